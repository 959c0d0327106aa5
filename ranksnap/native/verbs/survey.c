/* Tells preflight what the process uses, and what of that cannot be carried. */
#include "address.h"
#include "checkpoint.h"
#include "cm.h"
#include "qp.h"
#include "srq.h"

void report_gpu_memory(struct control_text *answer)
{
	unsigned count = dmabufs_held(NULL);

	FOR_EACH_CONTEXT(context)
		FOR_EACH(struct mr, mr, &context->mrs)
			count += mr->on_gpu;
	if (count)
		control_printf(answer, "gpu %u\n", count);
}

/* A posted receive holds its real key, and verbs has no way to take one back. */
static bool receives_into(struct receives *queue, const struct map *keys)
{
	if (!keys->count)
		return false;
	SPIN_LOCKED(&queue->lock);
	for (uint32_t i = 0; i < queue->capacity; i++) {
		const struct receive_slot *slot = receive_slot(queue, i);

		for (int j = 0; slot->slot.state != SLOT_FREE && j < slot->slot.num_sge; j++)
			if (map_find(keys, slot->sges[j].lkey))
				return true;
	}
	return false;
}

static void survey_qp(struct context *context, struct qp *qp, const struct map *gpu_keys, struct control_text *answer)
{
	struct receives *receives = qp->pub.srq ? &((struct srq *)qp->pub.srq)->receives : &qp->receives;
	const struct ibv_ah_attr *path = &qp->attr.ah_attr;
	const char *problem = NULL;

	if (qp_has_peer(qp)) {
		const int index =
			path->is_global ? real_gid_index(context->device, qp->attr.port_num, path->grh.sgid_index) : 0;

		control_printf(answer, "uses %s %u %u\n", name_of(context), qp->attr.port_num, index & 255);
	}
	if (qp->attr_mask & IBV_QP_PKEY_INDEX)
		control_printf(answer, "partition %s %u %u\n", name_of(context), qp->attr.port_num, qp->attr.pkey_index);
	if (!list_empty(&qp->groups))
		problem = "is in a multicast group. Turn multicast off, or leave the group in an on_checkpoint hook";
	else if (qp->attr_mask & (IBV_QP_ALT_PATH | IBV_QP_RATE_LIMIT))
		problem = "has an alternate path or a rate limit. Run the job without it";
	else if (qp_has_peer(qp) && path->src_path_bits)
		problem = "uses a further LID of its port. Run the job with one LID for each port";
	else if (qp->attr.qp_state == IBV_QPS_SQD)
		problem = "is in state SQD. Try again when it has left that state";
	else if (receives_into(receives, gpu_keys))
		problem = "has receives posted into GPU memory. Use RDMA writes for GPU memory, or turn GPUDirect off";
	if (problem)
		control_printf(answer, "problem has a queue pair (%#x on %s) that cannot be carried: it %s.\n",
			       qp->pub.qp_num, name_of(context), problem);
}

static void survey_dmabufs(struct control_text *answer)
{
	dmabufs_held(answer);
	FOR_EACH_CONTEXT(context)
		FOR_EACH(struct mr, mr, &context->mrs)
			if (mr->is_dmabuf && !mr->origin.serial)
				return control_printf(answer, "problem has registered a dma-buf on %s that it did not get from "
							      "CUDA, so it cannot be made again. Register that memory by its "
							      "address.\n", name_of(context));
}

enum control_status survey(struct control_text *answer)
{
	if (phase != SEALED)
		gpu_memory_note_freed();
	FOR_EACH_CONTEXT(context) {
		struct map gpu_keys = { 0 };

		control_printf(answer, "opened %s\n", name_of(context));
		if (context->real)
			control_printf(answer, "fd %d\n", context->real->cmd_fd);
		FOR_EACH(struct mr, mr, &context->mrs)
			if (mr->on_gpu)
				answer->overflowed |= !map_put(&gpu_keys, mr->pub.lkey, 0);
		FOR_EACH(struct qp, qp, &context->qps)
			survey_qp(context, qp, &gpu_keys, answer);
		FOR_EACH(struct ah, ah, &context->ahs)
			control_printf(answer, "uses %s %u %u\n", name_of(context), ah->attr.port_num,
				       real_gid_index(context->device, ah->attr.port_num, ah->attr.grh.sgid_index) & 255);
		map_clear(&gpu_keys);
	}
	survey_dmabufs(answer);
	report_gpu_memory(answer);
	cm_survey(answer);
	return CONTROL_OK;
}
