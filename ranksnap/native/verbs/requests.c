/* The keeper's requests. docs/rdma.md lists them, with the lines that they take and give. */
#include "checkpoint.h"
#include "cm.h"
#include "events.h"
#include "qp.h"
#include "requests.h"
#include "srq.h"

#define MAX_WAIT_MS 86400000

/* Regions are registered under keys that no table has yet. */
static bool keys_unpublished;
/* Another node's keys may have changed, so sends stay queued until `connect` says how. */
static bool awaiting_keys;
static bool released_without_keys;

/* The parent's objects are of no use in a child, which would only keep them from being dumped. */
void disown_all(void)
{
	contexts_disown();
	cm_disown();
	dmabufs_disown();
	keys_unpublished = awaiting_keys = released_without_keys = false;
}

static void set_phase(enum phase next)
{
	gate_set_phase(next);
	FOR_EACH_CONTEXT(context) {
		FOR_EACH(struct cq, cq, &context->cqs)
			cq_apply_phase(cq);
		FOR_EACH(struct srq, srq, &context->srqs)
			receives_apply_phase(&srq->receives);
		FOR_EACH(struct qp, qp, &context->qps) {
			receives_apply_phase(&qp->receives);
			sends_apply_phase(qp);
		}
	}
}

static bool take_deadline(char **body, long long *deadline, struct control_text *answer)
{
	char *line = control_line(body);
	const char *word = control_word(&line);
	uint64_t milliseconds;

	if (!word || strcmp(word, "within") || !control_number(&line, &milliseconds)) {
		control_printf(answer, "the request has no deadline");
		return false;
	}
	*deadline = deadline_in(milliseconds < MAX_WAIT_MS ? milliseconds : MAX_WAIT_MS);
	return true;
}

static void sweep_all(void)
{
	FOR_EACH_CONTEXT(context) {
		FOR_EACH(struct cq, cq, &context->cqs)
			cq_sweep(cq);
		async_collect(context);
	}
}

static bool is_reliable_and_well(const struct qp *qp)
{
	return qp->pub.qp_type == IBV_QPT_RC && qp_has_peer(qp) && !qp->failed && qp->attr.qp_state != IBV_QPS_ERR;
}

static uint64_t connection_key(const struct device *device, uint64_t number, uint64_t peer)
{
	return (uint64_t)(device->ordinal & 0x7fff) << 48 | (number & 0xffffff) << 24 | (peer & 0xffffff);
}

static uint32_t still_to_come(struct context *context, struct qp *qp, const struct map *expected)
{
	const struct map_entry *sent =
		map_find(expected, connection_key(context->device, qp->pub.qp_num, qp->attr.dest_qp_num));
	struct cq *cq = (struct cq *)qp->pub.recv_cq;
	int32_t missing;

	if (!sent || !is_reliable_and_well(qp))
		return 0;
	SPIN_LOCKED(&cq->lock);
	missing = (uint32_t)sent->value - qp->received;
	return missing > 0 ? missing : 0;
}

/* `expected` is NULL in a drain. */
static bool is_quiet(const struct map *expected, struct control_text *why)
{
	why->length = 0;
	sweep_all();
	FOR_EACH_CONTEXT(context)
		FOR_EACH(struct qp, qp, &context->qps) {
			const uint32_t sends = qp->attr.qp_state >= IBV_QPS_RTS ? sends_in_flight(qp) : 0;
			const uint32_t receives = expected ? still_to_come(context, qp, expected) : 0;

			if (!sends && !receives)
				continue;
			control_printf(why, "queue pair %#x on %s ", qp->pub.qp_num, name_of(context));
			if (sends)
				control_printf(why, "still has %u sends in flight; is its peer posting receives?",
					       sends);
			else
				control_printf(why, "has yet to see %u messages that its peer sent", receives);
			return false;
		}
	return cm_is_quiet(why);
}

static bool come_to_rest(long long deadline, const struct map *expected, struct control_text *why)
{
	if (phase == SEALED)
		return true;
	released_without_keys = false;
	set_phase(DRAINING);
	while (!is_quiet(expected, why))
		if (!gate_pause(deadline))
			return false;
	return true;
}

static enum control_status drain(char *body, struct control_text *answer)
{
	long long deadline;

	if (!take_deadline(&body, &deadline, answer))
		return CONTROL_FAILED;
	if (!come_to_rest(deadline, NULL, answer))
		return CONTROL_BUSY;
	FOR_EACH_CONTEXT(context)
		FOR_EACH(struct qp, qp, &context->qps) {
			const uint32_t count = is_reliable_and_well(qp) ? sends_that_took_receives(qp) : 0;
			const union ibv_gid *gid = &qp->attr.ah_attr.grh.dgid;

			if (!count)
				continue;
			if (qp->attr.ah_attr.is_global)
				control_printf(answer, "sent %016lx%016lx", be64toh(gid->global.subnet_prefix),
					       be64toh(gid->global.interface_id));
			else
				control_printf(answer, "sent %u", qp->attr.ah_attr.dlid);
			control_printf(answer, " %u %u %u\n", qp->attr.dest_qp_num, qp->pub.qp_num, count);
		}
	report_gpu_memory(answer);
	return CONTROL_OK;
}

static bool add_expectation(char *line, struct map *expected)
{
	const char *name = control_word(&line);
	const struct device *device;
	uint64_t number, peer, count;

	if (!name || !control_number(&line, &number) || !control_number(&line, &peer) || !control_number(&line, &count))
		return false;
	device = device_named(name);
	return !device || map_put(expected, connection_key(device, number, peer), count);
}

static void cut_off(void)
{
	set_phase(SEALED);
	sweep_all();
	FOR_EACH_CONTEXT(context) {
		FOR_EACH(struct channel, channel, &context->channels)
			channel_collect(channel);
		FOR_EACH(struct qp, qp, &context->qps)
			qp_note_real_state(qp);
	}
	placeholders_note();
}

static enum control_status seal(char *body, struct control_text *answer)
{
	enum control_status status = CONTROL_OK;
	struct map expected = { 0 };
	bool await_keys = false;
	long long deadline;

	if (!take_deadline(&body, &deadline, answer))
		return CONTROL_FAILED;
	for (char *line; status == CONTROL_OK && (line = control_line(&body));) {
		const char *kind = control_word(&line) ?: "";

		await_keys |= !strcmp(kind, "await-keys");
		if (!strcmp(kind, "expect") && !add_expectation(line, &expected)) {
			control_printf(answer, "cannot take in an 'expect' line");
			status = CONTROL_FAILED;
		}
	}
	if (status == CONTROL_OK) {
		/* Even if this node does not come to rest, another may go on to change its keys. */
		awaiting_keys |= await_keys;
		if (!come_to_rest(deadline, &expected, answer))
			status = CONTROL_BUSY;
		else if (phase != SEALED)
			cut_off();
	}
	map_clear(&expected);
	return status;
}

static bool is_sealed(struct control_text *why)
{
	/* A process that came to the gate after the seal has been waiting there, and has nothing. */
	if (list_empty(contexts()) && !cm_is_used())
		set_phase(SEALED);
	if (phase != SEALED)
		control_printf(why, "its RDMA state is not sealed");
	return phase == SEALED;
}

static void report_id(struct control_text *answer, const char *kind, const struct context *context, uint32_t virtual,
		      uint32_t real)
{
	if (virtual != real)
		control_printf(answer, "%s %s %u %u\n", kind, name_of(context), virtual, real);
}

/* A region without a real one is listed too, so that its key is given to no other. */
static enum control_status report_ids(struct control_text *answer)
{
	FOR_EACH_CONTEXT(context) {
		FOR_EACH(struct qp, qp, &context->qps)
			if (qp->real)
				report_id(answer, "qp", context, qp->pub.qp_num, qp->real->qp_num);
		FOR_EACH(struct mr, mr, &context->mrs) {
			report_id(answer, "key", context, mr->pub.lkey, mr->real ? mr->real->lkey : 0);
			if (mr->pub.rkey && mr->pub.rkey != mr->pub.lkey)
				report_id(answer, "key", context, mr->pub.rkey, mr->real ? mr->real->rkey : 0);
		}
	}
	cm_report(answer);
	return CONTROL_OK;
}

static bool is_whole(struct control_text *why)
{
	const bool needed = rebuild_is_needed();

	if (needed)
		control_printf(why, "its RDMA objects have not been rebuilt and connected");
	return !needed;
}

static bool memory_is_missing(void)
{
	FOR_EACH_CONTEXT(context)
		FOR_EACH(struct mr, mr, &context->mrs)
			if (mr->missing)
				return true;
	return dmabufs_are_missing();
}

/* Tables change only while the process is sealed. */
static bool load_tables(struct control_text *why)
{
	const enum phase before = phase;
	bool loaded;

	set_phase(SEALED);
	loaded = reconnect(why);
	keys_unpublished &= !loaded || memory_is_missing();
	set_phase(before);
	return loaded;
}

static enum control_status connect_all(struct control_text *answer)
{
	if (!load_tables(answer))
		return CONTROL_FAILED;
	if (released_without_keys)
		set_phase(RUNNING);
	awaiting_keys = released_without_keys = false;
	return CONTROL_OK;
}

static enum control_status release(char *body, struct control_text *answer)
{
	if (phase == RUNNING)
		return CONTROL_OK;
	if (!is_whole(answer) || (!strncmp(body, "reload", 6) && !load_tables(answer)))
		return CONTROL_FAILED;
	if (keys_unpublished) {
		control_printf(answer, "its GPU memory has not been registered again");
		return CONTROL_FAILED;
	}
	released_without_keys = awaiting_keys;
	set_phase(awaiting_keys ? DRAINING : RUNNING);
	return CONTROL_OK;
}

enum control_status handle_request(const char *verb, char *body, struct control_text *answer)
{
	GATE_BY(gate_lock);
	if (!strcmp(verb, "survey"))
		return survey(answer);
	if (!strcmp(verb, "drain"))
		return drain(body, answer);
	if (!strcmp(verb, "seal"))
		return seal(body, answer);
	if (!strcmp(verb, "deregister"))
		return is_sealed(answer) ? gpu_memory_deregister(&keys_unpublished, answer) : CONTROL_FAILED;
	if (!strcmp(verb, "pending")) {
		if (keys_unpublished)
			control_printf(answer, "unpublished\n");
		if (dmabufs_are_missing())
			control_printf(answer, "exports\n");
		return CONTROL_OK;
	}
	if (!strcmp(verb, "register"))
		return is_whole(answer) && register_missing_memory(answer) ? report_ids(answer) : CONTROL_FAILED;
	if (!strcmp(verb, "rebuild"))
		return is_sealed(answer) && rebuild(answer) ? report_ids(answer) : CONTROL_FAILED;
	if (!strcmp(verb, "connect"))
		return connect_all(answer);
	return strcmp(verb, "release") ? CONTROL_UNKNOWN : release(body, answer);
}
