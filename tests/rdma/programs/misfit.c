/* misfit bypass|stuck: does something that stands in a checkpoint's way, until $FINISH exists. */
#include <fcntl.h>

#include "link.h"

/* A send to itself for which no receive is posted, so it stays in flight. */
static struct ibv_qp *get_stuck(void)
{
	struct ibv_context *context = ibv_open_device(*ibv_get_device_list(NULL));
	struct ibv_cq *cq = ibv_create_cq(context, 2, NULL, NULL, 0);
	struct ibv_qp_init_attr init = { .send_cq = cq, .recv_cq = cq, .cap = { 1, 1, 1, 1 }, .qp_type = IBV_QPT_RC };
	struct ibv_qp *qp = ibv_create_qp(ibv_alloc_pd(context), &init);
	struct ibv_send_wr wr = { .opcode = IBV_WR_SEND }, *bad;
	struct endpoint self = { .qp_number = qp->qp_num };

	CHECK(!ibv_query_gid(context, 1, GID_INDEX, &self.gid));
	walk_to_rts(ibv_modify_qp, qp, &self);
	CHECK(!ibv_post_send(qp, &wr, &bad));
	return qp;
}

int main(int argc, char **argv)
{
	struct ibv_qp *qp = argc > 1 && !strcmp(argv[1], "stuck") ? get_stuck() : NULL;
	struct ibv_recv_wr wr = { 0 }, *bad;
	struct ibv_wc wc;

	CHECK(qp || open("/dev/infiniband/uverbs0", O_RDWR) >= 0);
	printf("in the way with %#x\n", qp ? qp->qp_num : 0);
	fflush(stdout);
	while (access(getenv("FINISH"), F_OK))
		usleep(200000);
	if (!qp)
		return 0;
	CHECK(!ibv_post_recv(qp, &wr, &bad));
	while (!ibv_poll_cq(qp->recv_cq, 1, &wc))
		usleep(10000);
	CHECK(wc.status == IBV_WC_SUCCESS && wc.opcode == IBV_WC_RECV);
	return 0;
}
