/*
 * RDMA from this GPU's memory into that of the same rank on the other node.
 *
 * Beside the sums there is always a probe under way, so that every pause holds one back. It writes a pattern
 * from this GPU to the other, and reads it back, together with the other's own. If it is released before both
 * are registered again, it fails. If it is released before their memory is back, it reads zeros.
 */
#include <stddef.h>

#include "library.h"

#define FIRST_PORT 7200
#define PATTERN(node) (0x5eed0000 + (node) * GPUS + device)

enum { SUM, PROBE, ARRIVAL };

static struct net_buffers *buffers;
static struct ibv_mr *on_gpu, *on_host;
static struct ibv_qp *qp;
static struct endpoint peer;
static uint64_t *read_back;
static bool probing;
static int bootstrap;

static void post(int id, enum ibv_wr_opcode opcode, struct ibv_mr *mr, void *here, size_t there, uint32_t size)
{
	struct ibv_send_wr *bad, request = {
		.wr_id = id, .sg_list = &(struct ibv_sge){ (uintptr_t)here, size, mr->lkey }, .num_sge = 1, .opcode = opcode,
		.send_flags = opcode == IBV_WR_RDMA_WRITE ? 0 : IBV_SEND_SIGNALED, .wr.rdma = { peer.address + there, peer.rkey },
	};

	CHECK(!ibv_post_send(qp, &request, &bad));
}

static void expect_arrival(void)
{
	struct ibv_recv_wr *bad, request = { .wr_id = ARRIVAL };

	CHECK(!ibv_post_recv(qp, &request, &bad));
}

static void meet(void) { exchange(bootstrap, "", (char[1]){ 0 }, 1); }

struct net_buffers *net_connect(bool listens)
{
	struct ibv_context *context = ibv_open_device(*ibv_get_device_list(NULL));
	struct ibv_pd *pd = ibv_alloc_pd(context);
	struct ibv_cq *cq = ibv_create_cq(context, 16, NULL, NULL, 0);
	struct ibv_qp_init_attr init = { .send_cq = cq, .recv_cq = cq, .cap = { 8, 8, 1, 1, 0 }, .qp_type = IBV_QPT_RC };
	const uint64_t pattern = PATTERN(node);
	char port[16];

	buffers = map(create(AT_DEVICE), AT_DEVICE);
	CU(cuMemcpy, &buffers->pattern, &pattern, sizeof pattern);
	CHECK(on_gpu = ibv_reg_mr(pd, buffers, sizeof *buffers, ALL_ACCESS));
	/* NCCL registers host cuMem too, when it sends through another rank's NIC. */
	read_back = map(create(AT_HOST_NUMA), AT_HOST_NUMA);
	CHECK(on_host = ibv_reg_mr(pd, read_back, 2 * sizeof *read_back, ALL_ACCESS));
	CHECK(qp = ibv_create_qp(pd, &init));
	struct endpoint own = { .address = (uintptr_t)buffers, .qp_number = qp->qp_num, .rkey = on_gpu->rkey };
	CHECK(!ibv_query_gid(context, 1, GID_INDEX, &own.gid));
	sprintf(port, "%d", FIRST_PORT + device);
	bootstrap = side_channel(listens ? NULL : "n1", port);
	exchange(bootstrap, &own, &peer, sizeof own);
	walk_to_rts(ibv_modify_qp, qp, &peer);
	expect_arrival();
	expect_arrival();
	meet();
	return buffers;
}

void net_send(uint64_t number)
{
	post(SUM, IBV_WR_RDMA_WRITE_WITH_IMM, on_gpu, buffers->sent, offsetof(struct net_buffers, received[number % 2]), BYTES);
}

/* The number of sums that have both left and arrived. */
static uint64_t take_completions(void)
{
	static uint64_t counts[ARRIVAL + 1];

	for (struct ibv_wc completion; ibv_poll_cq(qp->send_cq, 1, &completion); counts[completion.wr_id]++) {
		CHECK_EQUAL(completion.status, IBV_WC_SUCCESS);
		if (completion.wr_id == ARRIVAL)
			expect_arrival();
		if (completion.wr_id == PROBE) {
			CHECK_EQUAL(read_back[0], (uint64_t)PATTERN(!node));
			CHECK_EQUAL(read_back[1], (uint64_t)PATTERN(node));
			probing = false;
		}
	}
	return counts[SUM] < counts[ARRIVAL] ? counts[SUM] : counts[ARRIVAL];
}

uint64_t net_progress(void)
{
	const uint64_t done = take_completions();

	if (!probing) {
		probing = true;
		read_back[0] = read_back[1] = 0;
		post(PROBE, IBV_WR_RDMA_WRITE, on_gpu, &buffers->pattern, offsetof(struct net_buffers, echo), sizeof(uint64_t));
		post(PROBE, IBV_WR_RDMA_READ, on_host, read_back, offsetof(struct net_buffers, pattern), 2 * sizeof *read_back);
	}
	return done;
}

void net_free(void)
{
	for (; probing; rest())
		take_completions();
	meet();
	CHECK(!ibv_destroy_qp(qp) && !ibv_dereg_mr(on_gpu) && !ibv_dereg_mr(on_host));
	free_mapped(read_back);
	free_mapped(buffers);
}
