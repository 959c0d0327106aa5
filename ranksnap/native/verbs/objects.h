/*
 * The application holds these stable objects; each stands in front of a real one that a restore
 * replaces. `pub` is the part that the application sees, and holds the virtual ids.
 *
 * libibverbs and its providers call exported verbs on real objects too, so each export begins by
 * passing on whatever is not ours.
 */
#pragma once

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "control.h"
#include "gate.h"
#include "ids.h"
#include "list.h"
#include "mailbox.h"
#include "real.h"

#define MAX_SGE 256
/* Queue pair numbers have 24 bits. This one marks a datagram's sender as a real number, which no table lists. */
#define UNTRANSLATED_QP (1u << 24)

struct device {
	struct ibv_device pub;
	/* Vendor libraries look here for their own mark. Finding none, they report themselves absent. */
	char no_vendor[256];
	struct list link;
	struct ibv_device *real; /* NULL if this node has none for it */
	__be64 guid;
	int index;
	uint16_t ordinal;
};

struct context {
	struct verbs_context pub;
	struct list link;
	struct ibv_context *real;
	struct device *device;
	const struct adapter *adapter;
	struct mailbox async;
	int max_cqe;
	struct list pds, mrs, channels, cqs, srqs, qps, ahs;
	/* For the regions that the processor can touch: lkey -> what to add to an address in a work request. */
	struct map host_regions;
	spinlock host_regions_lock;
};

struct pd {
	struct ibv_pd pub;
	struct list link;
	struct ibv_pd *real;
};

struct mr {
	struct ibv_mr pub;
	struct list link;
	struct ibv_mr *real; /* NULL also if its memory is gone */
	uint64_t iova;
	unsigned access;
	bool on_gpu, missing; /* missing: it is yet to be registered again */
	bool freed;           /* its GPU memory was gone while the GPU still worked */
	bool unpinnable;      /* at the last look */
};

struct channel {
	struct ibv_comp_channel pub;
	struct list link;
	struct ibv_comp_channel *real;
	struct mailbox events;
};

/* Why a call must leave the fast path. */
enum {
	DIVERT_DRAINING = 1,
	DIVERT_SEALED = 2,
	DIVERT_TRANSLATE = 4,
	DIVERT_STASH = 8,     /* a completion queue has stashed completions */
	DIVERT_DATAGRAM = 16, /* sends name an address handle */
	DIVERT_CRAMPED = 32,  /* the completion queue could not grow enough for hidden completions */
};

/*
 * One posted work request. Its address is the real wr_id. The poster fills it and the poller frees
 * it, under different locks, so `state` is what hands it over.
 */
enum { SLOT_FREE, SLOT_HIDDEN_SEND, SLOT_RECEIVE, SLOT_SEND };

struct slot {
	uint64_t wr_id;
	atomic_uint state;
	int num_sge;
	struct slot *next;
	struct qp *qp; /* NULL in a shared receive queue */
};

struct receive_slot {
	struct slot slot;
	uint64_t order;
	struct ibv_sge sges[];
};

struct receives {
	spinlock lock;
	unsigned divert;
	struct slot *cursor;
	void *slots;
	uint32_t capacity, max_sge;
	uint64_t posted;
	struct context *context;
	struct ibv_qp *real_qp; /* one of these two */
	struct ibv_srq *real_srq;
	bool missing; /* the real queue is new, and has none of the receives yet */
};

struct sends {
	spinlock lock;
	unsigned divert;
	struct slot *cursor, *slots;
	unsigned plain_state; /* of a send without IBV_SEND_SIGNALED */
	struct ibv_send_wr scratch, *refused;
	struct ibv_sge scratch_sge;
	uint32_t capacity, held_count;
	uint32_t posted[256]; /* by opcode */
	struct list held;
};

struct cq {
	union {
		struct ibv_cq pub;
		struct ibv_cq_ex pub_ex;
	};
	spinlock lock;
	atomic_uint divert;
	struct ibv_cq *real;
	int (*real_poll)(struct ibv_cq *, int, struct ibv_wc *);
	uint64_t seen; /* completions taken from the real queue that the application has or will have */
	struct ibv_wc *stash;
	size_t stash_first, stash_end, stash_size;
	struct map shared; /* real number -> QP, for those that receive from an SRQ */

	unsigned arms; /* requests for an event since the last one came */
	int solicited_only;
	uint64_t seen_when_armed, polled_when_woken;

	struct list link;
	int vector;
	int64_t hidden_room; /* what its QPs' unsignalled sends may add */
	struct ibv_modify_cq_attr moderation;
	uint32_t events_given, async_given;

	pthread_mutex_t iterating; /* from ibv_start_poll to ibv_end_poll */
	struct ibv_wc current;
};

struct srq {
	struct ibv_srq pub;
	struct list link;
	struct receives receives;
	struct ibv_srq_attr attr;
	uint32_t async_given;
};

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
	struct list groups;
	struct builder *builder;
	uint32_t async_given;
};

struct ah {
	struct ibv_ah pub;
	struct ibv_ah *real;
	const struct adapter *peer;
	struct list link;
	struct ibv_ah_attr attr;
};

extern struct list devices, contexts;

int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad);

static inline bool ours(const struct ibv_context *context)
{
	return context->ops.post_send == post_send;
}

static inline struct context *to_context(struct ibv_context *pub)
{
	return CONTAINER(pub, struct context, pub.context);
}

static inline const char *name_of(const struct context *context)
{
	return context->device->pub.name;
}

#define REAL_PD(pub) (((struct pd *)(pub))->real)

static inline void *fail(int error)
{
	errno = error;
	return NULL;
}

/* For the end of a failed constructor. */
static inline void *discard(void *object, int error)
{
	free(object);
	return fail(error);
}

/*
 * Unless they say otherwise, the functions below need the gate, and return 0 or an errno value.
 * A *_realize function makes the real object where there is none.
 */

/* device.c */
int devices_refresh(void);
const struct alias *device_alias(const struct device *device);
int context_realize(struct context *context);
void context_find_adapter(struct context *context);
void contexts_disown(void);

/* query.c */
void queries_install(struct verbs_context *context);
int real_gid_index(const struct context *context, uint8_t port, int index);
int virtual_gid_index(const struct device *device, uint8_t port, int real_index);

/* memory.c */
int pd_realize(struct pd *pd);
int mr_realize(struct mr *mr);
struct ibv_mr *mr_register_real(const struct mr *mr);
int advise_mr(struct ibv_pd *pd, enum ibv_advise_mr_advice advice, uint32_t flags, struct ibv_sge *sges,
	      uint32_t count);

/* pinning.c */
void gpu_memory_note_freed(void);
enum control_status gpu_memory_deregister(bool *any, struct control_text *why);
bool mr_was_freed(const struct mr *mr);

/* cq.c, poll.c, cq_ex.c */
int cq_realize(struct cq *cq);
int cq_make_room(struct cq *cq, int64_t hidden);
bool cq_is_cramped(const struct cq *cq);
int modify_cq(struct ibv_cq *cq, struct ibv_modify_cq_attr *attr);
int poll_cq(struct ibv_cq *cq, int count, struct ibv_wc *wc);
void cq_apply_phase(struct cq *cq);
/* These two take the queue's lock, and do not need the gate. */
void cq_sweep(struct cq *cq);
void cq_stash(struct cq *cq, const struct ibv_wc *wc);
struct ibv_cq_ex *create_cq_ex(struct ibv_context *context, struct ibv_cq_init_attr_ex *attr);

/* events.c */
int channel_realize(struct channel *channel);
void channel_collect(struct channel *channel);
void async_collect(struct context *context);
int req_notify_cq(struct ibv_cq *cq, int solicited_only);
int cq_rearm(struct cq *cq);
/* Waits, without the gate, until the application has acknowledged `given` events. */
void await_acks(pthread_mutex_t *mutex, pthread_cond_t *cond, const uint32_t *acked, uint32_t given);

/* receive.c, srq.c */
int receives_init(struct receives *queue, struct context *context, uint32_t capacity, uint32_t max_sge);
struct receive_slot *receive_slot(const struct receives *queue, uint32_t index);
void receives_apply_phase(struct receives *queue);
void receives_reset(struct receives *queue);
int receives_repost(struct receives *queue);
int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad);
int post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad);
int srq_realize(struct srq *srq);

/* send.c, send_ex.c */
int post_all_or_none(struct qp *qp, struct ibv_send_wr *wrs, uint32_t count); /* without the gate */
int sends_init(struct qp *qp);
void sends_apply_phase(struct qp *qp);
void sends_reset(struct qp *qp);
bool sends_are_held(struct qp *qp);
uint32_t sends_in_flight(struct qp *qp);
uint32_t sends_that_took_receives(struct qp *qp);
struct ibv_qp *create_qp_ex(struct ibv_context *context, struct ibv_qp_init_attr_ex *attr);
void builder_free(struct builder *builder);

/* qp.c, qp_state.c */
int qp_realize(struct qp *qp);
void qp_sweep(struct qp *qp);
void qp_note_real_state(struct qp *qp);
bool qp_has_peer(const struct qp *qp);
int qp_reconnect(struct qp *qp);

/* address.c */
const struct adapter *peer_adapter(const struct ibv_ah_attr *virtual);
int address_to_real(const struct context *context, struct ibv_ah_attr *attr, uint8_t port);
void address_to_virtual(const struct device *device, struct ibv_ah_attr *attr);
/* Each rewrites an address if it is one of the job's, and then returns its entry. */
const struct address *convert_gid(union ibv_gid *gid, bool from_real);
const struct address *convert_ipv4(uint32_t *ip, bool from_real);
int ah_realize(struct ah *ah);
void datagram_to_virtual(struct context *context, struct ibv_wc *wc, const struct receive_slot *slot);

/* survey.c */
enum control_status survey(char *body, struct control_text *answer);
void report_gpu_memory(struct control_text *answer);

/* requests.c, rebuild.c, placeholders.c */
control_handler handle_request;
void requests_reset(void);
bool rebuild_is_needed(void);
bool rebuild(struct control_text *why);
bool register_missing_memory(struct control_text *why);
bool reconnect(struct control_text *why);
void placeholders_note(void);
void placeholders_remove(void);

/* cm.c, cm_restore.c */
void cm_install(void);
void cm_disown(void);
void cm_survey(struct control_text *answer);
bool cm_is_quiet(struct control_text *why);
bool cm_is_used(void);
bool cm_is_dead(void);
bool cm_rebuild(struct control_text *why);
void cm_report(struct control_text *answer);
bool cm_reconnect(struct control_text *why);
