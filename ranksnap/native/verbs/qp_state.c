/* A queue pair's attributes: recorded as the application sets them, and replayed after a restore. */
#include "address.h"
#include "cq.h"
#include "qp.h"

#define RECORDED(X)                                                                                       \
	X(STATE, qp_state) X(ACCESS_FLAGS, qp_access_flags) X(PKEY_INDEX, pkey_index) X(PORT, port_num)   \
	X(QKEY, qkey) X(AV, ah_attr) X(PATH_MTU, path_mtu) X(TIMEOUT, timeout) X(RETRY_CNT, retry_cnt)    \
	X(RNR_RETRY, rnr_retry) X(RQ_PSN, rq_psn) X(MAX_QP_RD_ATOMIC, max_rd_atomic)                      \
	X(MIN_RNR_TIMER, min_rnr_timer) X(SQ_PSN, sq_psn) X(MAX_DEST_RD_ATOMIC, max_dest_rd_atomic)       \
	X(DEST_QPN, dest_qp_num)

static const int attributes_of[] = {
	[IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS | IBV_QP_QKEY,
	[IBV_QPS_RTR] = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
			IBV_QP_MIN_RNR_TIMER,
	[IBV_QPS_RTS] = IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
			IBV_QP_MAX_QP_RD_ATOMIC,
	[IBV_QPS_ERR] = 0,
};

bool qp_has_peer(const struct qp *qp)
{
	return qp->pub.qp_type != IBV_QPT_UD && qp->attr_mask & IBV_QP_AV;
}

/* `attr` is a copy, in virtual ids. */
static int modify_real(struct qp *qp, struct ibv_qp_attr *attr, int mask)
{
	const struct adapter *peer = mask & IBV_QP_AV ? peer_adapter(&attr->ah_attr) : qp->peer;
	const uint8_t port = mask & IBV_QP_PORT ? attr->port_num : qp->attr.port_num;
	int error = mask & IBV_QP_AV ? address_to_real(to_context(qp->pub.context), &attr->ah_attr, port) : 0;

	if (mask & IBV_QP_PKEY_INDEX) {
		const int index = real_pkey_index(to_context(qp->pub.context)->device, port, attr->pkey_index);

		if (index == NO_INDEX)
			return ENOKEY;
		attr->pkey_index = index;
	}
	if (mask & IBV_QP_DEST_QPN)
		attr->dest_qp_num = map_translate(&peer->qps, attr->dest_qp_num);
	error = error ?: REAL(ibv_modify_qp)(qp->real, attr, mask);
	if (!error) {
		SPIN_LOCKED(&qp->sends.lock);
		qp->peer = peer;
	}
	return error;
}

static void forget_connection(struct qp *qp)
{
	struct cq *cq = (struct cq *)qp->pub.recv_cq;

	qp_sweep(qp);
	sends_reset(qp);
	receives_reset(&qp->receives);
	spin_lock(&cq->lock);
	qp->received = 0;
	spin_unlock(&cq->lock);
	qp->attr_mask = 0;
	memset(qp->agreed, 0, sizeof(qp->agreed));
	qp->failed = qp->was_established = false;
}

static void set_public_state(struct qp *qp, enum ibv_qp_state state)
{
	SPIN_LOCKED(&qp->sends.lock);
	qp->pub.state = state;
}

/* A card takes the options with the next change, and keeps those of them that it has. */
static void note_agreement(struct qp *qp)
{
	const enum ibv_qp_state state = qp->attr.qp_state;

	if (qp->wished.vendor_id && state >= IBV_QPS_INIT && state <= IBV_QPS_RTS &&
	    REAL(ibv_query_ece)(qp->real, &qp->agreed[state]))
		qp->agreed[state] = qp->wished;
	qp->wished.vendor_id = 0;
}

int ibv_set_ece(struct ibv_qp *pub, struct ibv_ece *ece)
{
	struct qp *qp = (struct qp *)pub;
	int error;

	if (!ours(pub->context))
		return REAL(ibv_set_ece)(pub, ece);
	GATE();
	error = REAL(ibv_set_ece)(qp->real, ece);
	if (!error)
		qp->wished = *ece;
	return error;
}

int ibv_query_ece(struct ibv_qp *pub, struct ibv_ece *ece)
{
	if (!ours(pub->context))
		return REAL(ibv_query_ece)(pub, ece);
	GATE();
	return REAL(ibv_query_ece)(((struct qp *)pub)->real, ece);
}

int ibv_modify_qp(struct ibv_qp *pub, struct ibv_qp_attr *attr, int mask)
{
	const bool resets = mask & IBV_QP_STATE && attr->qp_state == IBV_QPS_RESET;
	struct qp *qp = (struct qp *)pub;
	struct ibv_qp_attr copy = { 0 };
	int error;

	if (!ours(pub->context))
		return REAL(ibv_modify_qp)(pub, attr, mask);
	if (mask & IBV_QP_CAP)
		return errno = EOPNOTSUPP;
	/* An application built long ago has a shorter structure. */
	memcpy(&copy, attr, mask & IBV_QP_RATE_LIMIT ? sizeof(copy) : offsetof(struct ibv_qp_attr, rate_limit));
	GATE();
	while (mask & IBV_QP_STATE && sends_are_held(qp))
		gate_wait(); /* they were posted first */
	if (resets)
		qp_sweep(qp);
	error = modify_real(qp, &copy, mask);
	if (error)
		return errno = error;
	if (resets)
		forget_connection(qp);
#define RECORD(bit, field) if (mask & IBV_QP_##bit) qp->attr.field = attr->field;
	RECORDED(RECORD)
	qp->attr_mask |= mask;
	note_agreement(qp);
	set_public_state(qp, qp->attr.qp_state);
	return 0;
}

int ibv_query_qp(struct ibv_qp *pub, struct ibv_qp_attr *attr, int mask, struct ibv_qp_init_attr *init)
{
	struct qp *qp = (struct qp *)pub;
	int error;

	if (!ours(pub->context))
		return REAL(ibv_query_qp)(pub, attr, mask, init);
	GATE();
	error = REAL(ibv_query_qp)(qp->real, attr, mask, init);
	if (error)
		return error;
	if (mask & IBV_QP_STATE)
		set_public_state(qp, attr->qp_state);
	if (ids_in_force() && qp_has_peer(qp)) {
		attr->ah_attr = qp->attr.ah_attr;
		attr->dest_qp_num = qp->attr.dest_qp_num;
	}
	if (qp->attr_mask & IBV_QP_PKEY_INDEX)
		attr->pkey_index = qp->attr.pkey_index;
	attr->cap = qp->granted;
	*init = (struct ibv_qp_init_attr){
		.qp_context = pub->qp_context,
		.send_cq = pub->send_cq,
		.recv_cq = pub->recv_cq,
		.srq = pub->srq,
		.cap = qp->granted,
		.qp_type = pub->qp_type,
		.sq_sig_all = qp->sends.plain_state == SLOT_SEND,
	};
	return 0;
}

int ibv_query_qp_data_in_order(struct ibv_qp *pub, enum ibv_wr_opcode opcode, uint32_t flags)
{
	if (!ours(pub->context))
		return REAL(ibv_query_qp_data_in_order)(pub, opcode, flags);
	return 0; /* the next card may not keep the promise */
}

/* Asking a card costs a firmware call, so only QPs that have shown an error are asked. */
void qp_note_real_state(struct qp *qp)
{
	struct ibv_qp_init_attr init;
	struct ibv_qp_attr attr;

	if (!qp->failed || REAL(ibv_query_qp)(qp->real, &attr, IBV_QP_STATE, &init))
		return;
	if (attr.qp_state == IBV_QPS_ERR)
		qp->attr.qp_state = IBV_QPS_ERR;
	else if (qp->pub.qp_type != IBV_QPT_RC)
		qp->failed = false;
}

static int ask_for(struct qp *qp, struct ibv_ece *ece)
{
	return ece->vendor_id && REAL(ibv_set_ece)(qp->real, ece) && ece->options ? OTHER_OPTIONS : 0;
}

/* Each end asks for what was agreed, and neither learns what the other got. So both must get all of it. */
static int check_agreement(struct qp *qp)
{
	const struct ibv_ece *last = qp->agreed + IBV_QPS_RTS;
	struct ibv_ece now;

	while (last > qp->agreed && !last->vendor_id)
		last--;
	if (last->options && (REAL(ibv_query_ece)(qp->real, &now) || now.options != last->options))
		return OTHER_OPTIONS;
	return ask_for(qp, &qp->wished);
}

static int replay(struct qp *qp, enum ibv_qp_state state)
{
	struct ibv_qp_attr attr = qp->attr;

	attr.qp_state = state;
	if (qp->real->state >= state)
		return 0;
	if (state <= IBV_QPS_RTS && ask_for(qp, &qp->agreed[state]))
		return OTHER_OPTIONS;
	return modify_real(qp, &attr, IBV_QP_STATE | (qp->attr_mask & attributes_of[state]));
}

/* Both ends start again from the packet sequence numbers that they first agreed on. */
int qp_reconnect(struct qp *qp)
{
	enum ibv_qp_state goal = qp->attr.qp_state;
	int error = 0;

	/* A peer outside the job has not followed us, so that connection is over, as a TCP one would be. */
	if (qp_has_peer(qp) && ids_in_force() && peer_adapter(&qp->attr.ah_attr) == &unlisted_adapter)
		goal = qp->attr.qp_state = IBV_QPS_ERR;
	if (qp->attr_mask & IBV_QP_PORT)
		error = replay(qp, IBV_QPS_INIT) ?: receives_repost(&qp->receives);
	if (!error && goal == IBV_QPS_ERR)
		error = replay(qp, IBV_QPS_ERR);
	for (enum ibv_qp_state state = IBV_QPS_RTR; !error && goal <= IBV_QPS_RTS && state <= goal; state++)
		error = replay(qp, state);
	if (!error && goal != IBV_QPS_ERR)
		error = check_agreement(qp);
	qp->unconnected = error;
	return error;
}
