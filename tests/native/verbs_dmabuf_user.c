/* The verbs calls of a rank of gpu_puppet.py, over the null provider. */
#include <dlfcn.h>
#include <sys/eventfd.h>

#include "../rdma/programs/link.h"

static struct ibv_pd *pd;
static struct ibv_qp *qp;
static struct ibv_ah *ah;
static struct ibv_mr *host;

void open_device(void)
{
	struct ibv_context *context = ibv_open_device(*ibv_get_device_list(NULL));
	struct ibv_cq *cq = ibv_create_cq(context, 4, NULL, NULL, 0);
	struct ibv_qp_init_attr init = { .send_cq = cq, .recv_cq = cq, .cap = { 1, 1, 1, 1, 0 }, .qp_type = IBV_QPT_UD };
	struct ibv_ah_attr own = { .is_global = 1, .port_num = 1, .grh.dgid.raw = { 0xfe, 0x80, [15] = 1 } };

	CHECK((pd = ibv_alloc_pd(context)) && (qp = ibv_create_qp(pd, &init)));
	for (enum ibv_qp_state state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++)
		CHECK(!ibv_modify_qp(qp, &(struct ibv_qp_attr){ .qp_state = state, .port_num = 1 },
				     IBV_QP_STATE | IBV_QP_PORT));
	CHECK(ah = ibv_create_ah(pd, &own));
	CHECK(host = ibv_reg_mr(pd, &host, sizeof(host), 0));
}

/* Gives the region's key, or a negative errno value. */
int register_dmabuf(int fd, uint64_t offset, size_t length, uint64_t iova)
{
	const struct ibv_mr *mr = ibv_reg_dmabuf_mr(pd, offset, length, iova, fd, IBV_ACCESS_LOCAL_WRITE);

	return mr ? (int)mr->lkey : -errno;
}

/* Has the device write a datagram's header there. The GID begins at its ninth byte. */
void deliver(uint32_t key, uint64_t iova)
{
	struct ibv_recv_wr *bad_receive, receive = { .sg_list = &(struct ibv_sge){ iova, 40, key }, .num_sge = 1 };
	struct ibv_send_wr *bad_send, send = {
		.sg_list = &(struct ibv_sge){ (uintptr_t)&host, 0, host->lkey },
		.num_sge = 1,
		.opcode = IBV_WR_SEND,
		.wr.ud = { ah, qp->qp_num, 0 },
	};
	struct ibv_wc wc;

	CHECK(!ibv_post_recv(qp, &receive, &bad_receive) && !ibv_post_send(qp, &send, &bad_send));
	while (!ibv_poll_cq(qp->recv_cq, 1, &wc))
		usleep(1000);
	CHECK(wc.status == IBV_WC_SUCCESS);
	ibv_poll_cq(qp->send_cq, 1, &wc);
}

/* As CRIU does. */
void lose_device(void)
{
	CHECK(dup2(eventfd(0, 0), *(int *)dlsym(dlopen("libibverbs.so.1", RTLD_NOW), "null_provider_fd")) >= 0);
}
