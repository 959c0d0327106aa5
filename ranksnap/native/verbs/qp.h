/* Queue pairs. */
#pragma once

#include "receive.h"
#include "send.h"

struct qp {
	union {
		struct ibv_qp pub;
		struct ibv_qp_ex pub_ex;
	};
	struct ibv_qp *real;
	int (*real_post_send)(struct ibv_qp *, struct ibv_send_wr *, struct ibv_send_wr **);
	const struct adapter *peer;
	struct sends sends;
	struct receives receives;
	uint32_t received;   /* under the receive CQ's lock */
	atomic_bool failed;  /* an error has been seen, so the real state may not be `attr.qp_state` */
	bool unconnected;    /* rebuilt, and yet to be walked to its old state */
	bool was_established; /* IBV_EVENT_COMM_EST has been reported */

	struct list link;
	struct ibv_qp_cap asked, granted;
	struct ibv_qp_attr attr; /* the latest value of everything in `attr_mask` */
	int attr_mask;
	/* ECE options, with no vendor where there are none: for the next change of state, and as each has left them. */
	struct ibv_ece wished, agreed[IBV_QPS_RTS + 1];
	struct list groups;
	struct builder *builder;
	uint32_t async_given;
};

int qp_realize(struct qp *qp);
void qp_sweep(struct qp *qp);
void qp_note_real_state(struct qp *qp);
bool qp_has_peer(const struct qp *qp);
#define OTHER_OPTIONS (-1)
/* Also fails with OTHER_OPTIONS. */
int qp_reconnect(struct qp *qp);
struct ibv_qp *create_qp_ex(struct ibv_context *context, struct ibv_qp_init_attr_ex *attr);
