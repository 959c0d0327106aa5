/* Makes the real objects again after a restore. Each step does only what is missing, so it can be repeated. */
#include "address.h"
#include "checkpoint.h"
#include "cm.h"
#include "events.h"
#include "hosts.h"
#include "qp.h"
#include "srq.h"
#include "sysfs.h"

bool rebuild_is_needed(void)
{
	FOR_EACH_CONTEXT(context) {
		if (!context->real || is_placeholder(context->real->cmd_fd))
			return true;
		FOR_EACH(struct qp, qp, &context->qps)
			if (!qp->real || qp->unconnected)
				return true;
	}
	return cm_is_dead();
}

/* A provider frees an object only once the kernel has, so what it allocated for these stays behind. */
static void forget(struct context *context)
{
	FOR_EACH(struct ah, ah, &context->ahs)
		ah->real = NULL;
	FOR_EACH(struct qp, qp, &context->qps)
		qp->real = qp->receives.real_qp = NULL;
	FOR_EACH(struct srq, srq, &context->srqs)
		srq->receives.real_srq = NULL;
	FOR_EACH(struct cq, cq, &context->cqs) {
		cq->real = NULL;
		map_clear(&cq->shared);
	}
	FOR_EACH(struct channel, channel, &context->channels) {
		mailbox_detach(&channel->events);
		if (channel->real) {
			channel->real->refcnt = 0;
			REAL(ibv_destroy_comp_channel)(channel->real);
		}
		channel->real = NULL;
	}
	FOR_EACH(struct mr, mr, &context->mrs) {
		mr->missing |= mr->real != NULL;
		mr->real = NULL;
	}
	FOR_EACH(struct pd, pd, &context->pds)
		pd->real = NULL;
	mailbox_detach(&context->async);
	REAL(ibv_close_device)(context->real);
	context->real = NULL;
}

static bool went_well(int error, const char *action, const struct context *context, struct control_text *why)
{
	if (error)
		control_printf(why, "cannot %s on %s: %s", action, name_of(context), strerror(error));
	return !error;
}

#define FOR_ALL(type, item, list, call, action)            \
	FOR_EACH(type, item, &context->list)               \
		if (!went_well(call, action, context, why)) \
			return false

static bool register_memory_of(struct context *context, struct control_text *why)
{
	FOR_EACH(struct mr, mr, &context->mrs) {
		const int error = mr->missing && !mr->is_dmabuf ? mr_realize(mr) : 0;
		const char *action = !mr->on_gpu     ? "register memory (see ulimit -l)" :
				     error == EFAULT ? "register GPU memory (is nvidia_peermem loaded?)" :
						       "register GPU memory";

		/* A region whose memory has been freed stays, without a real one. */
		if (!(error == EFAULT && mr_was_freed(mr)) && !went_well(error, action, context, why))
			return false;
		mr->missing &= mr->is_dmabuf;
	}
	return true;
}

bool register_missing_memory(struct control_text *why)
{
	FOR_EACH_CONTEXT(context)
		if (!register_memory_of(context, why))
			return false;
	return dmabufs_restore(why);
}

static bool rebuild_context(struct context *context, struct control_text *why)
{
	if (!went_well(context_realize(context), "open a stand-in for the device that it used", context, why))
		return false;
	FOR_ALL(struct pd, pd, pds, pd_realize(pd), "allocate a protection domain");
	FOR_ALL(struct channel, channel, channels, channel_realize(channel), "create a completion channel");
	FOR_ALL(struct cq, cq, cqs, cq->real ? 0 : cq_realize(cq) ?: cq_rearm(cq), "create a completion queue");
	FOR_ALL(struct srq, srq, srqs, srq_realize(srq), "create a shared receive queue");
	FOR_ALL(struct qp, qp, qps, qp_realize(qp), "create a queue pair");
	return true;
}

bool rebuild(struct control_text *why)
{
	FOR_EACH_CONTEXT(context)
		if (context->real && is_placeholder(context->real->cmd_fd))
			forget(context);
	placeholders_remove();
	if (!aliases_load()) {
		control_printf(why, "cannot read verbs.devices in %s", control_folder());
		return false;
	}
	if (devices_are_listed()) {
		devices_refresh(); /* if it fails, a context finds no device and says so */
		sysfs_install();
	}
	FOR_EACH_CONTEXT(context)
		if (!rebuild_context(context, why))
			return false;
	return register_missing_memory(why) && cm_rebuild(why);
}

static int srq_reconnect(struct srq *srq)
{
	const bool armed = srq->receives.missing && srq->attr.srq_limit;

	return receives_repost(&srq->receives) ?:
		       armed ? REAL(ibv_modify_srq)(srq->receives.real_srq, &srq->attr, IBV_SRQ_LIMIT) : 0;
}

/* Over RoCE the kernel gives up on a neighbour after a second, and all nodes look for theirs at once. */
#define PATIENTLY(call)                                                        \
	({                                                                     \
		int result;                                                    \
		for (int tries = 30; (result = (call)) == ETIMEDOUT && --tries;) \
			nap(100000);                                           \
		result;                                                        \
	})

static bool reconnect_context(struct context *context, struct control_text *why)
{
	FOR_ALL(struct ah, ah, ahs, PATIENTLY(ah_realize(ah)), "create an address handle");
	FOR_ALL(struct srq, srq, srqs, srq_reconnect(srq), "post receives again");
	FOR_EACH(struct qp, qp, &context->qps) {
		const int error = qp->unconnected ? PATIENTLY(qp_reconnect(qp)) : 0;

		if (error == OTHER_OPTIONS) {
			control_printf(why, "the card that stands in for %s lacks options (ECE) that a queue pair agreed on with "
					    "its peer. Choose nodes with the same cards, or start the job with NCCL_IB_ECE_ENABLE=0",
				       name_of(context));
			return false;
		}
		if (!went_well(error, "connect a queue pair", context, why))
			return false;
	}
	return true;
}

bool reconnect(struct control_text *why)
{
	FOR_EACH_CONTEXT(context)
		if (!context->real || is_placeholder(context->real->cmd_fd)) {
			control_printf(why, "its RDMA objects have not been rebuilt");
			return false;
		}
	if (!aliases_load() || !hosts_load() || !ids_load()) {
		control_printf(why, "cannot read the id tables in %s", control_folder());
		return false;
	}
	/* The old tables are freed, so every pointer into them is set before anything can fail. */
	FOR_EACH_CONTEXT(context) {
		context_find_adapter(context);
		FOR_EACH(struct qp, qp, &context->qps)
			qp->peer = qp_has_peer(qp) ? peer_adapter(&qp->attr.ah_attr) : &unlisted_adapter;
		FOR_EACH(struct ah, ah, &context->ahs)
			ah->peer = peer_adapter(&ah->attr);
	}
	FOR_EACH_CONTEXT(context)
		if (!reconnect_context(context, why))
			return false;
	return cm_reconnect(why);
}
