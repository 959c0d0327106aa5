/*
 * sequence PORT [HOST]: both ends stream numbered messages, and fail on one that is lost, repeated or
 * out of order. Fifteen sends in sixteen are unsignalled. In turn they are plain sends, inline sends
 * from a buffer that is overwritten at once, writes with immediate data, and sends behind an atomic
 * add, which shows a repeat that no receive would. A second thread posts the receives' replacements.
 */
#include <pthread.h>
#include <semaphore.h>

#include "link.h"

#define DEPTH 64
#define SIGNAL_EVERY 16
#define WORDS 300
#define LAST UINT64_MAX

static struct {
	uint64_t out[DEPTH][WORDS], in[DEPTH][WORDS], written[4 * DEPTH][WORDS], counter, fetched[DEPTH];
} memory;

static struct ibv_qp *qp;
static struct ibv_mr *mr;
static struct endpoint peer;
static sem_t consumed;

static void post_receive(uint64_t number)
{
	struct ibv_sge sge = { (uintptr_t)memory.in[number % DEPTH], sizeof(memory.in[0]), mr->lkey };
	struct ibv_recv_wr wr = { .wr_id = number, .sg_list = &sge, .num_sge = 1 }, *bad;

	CHECK(!ibv_post_recv(qp, &wr, &bad));
}

static void *replenish(void *unused)
{
	for (uint64_t number = 0;; number++) {
		while (sem_wait(&consumed))
			;
		post_receive(number);
	}
	return unused;
}

static void post_message(uint64_t number, bool last)
{
	uint64_t *words = memory.out[number % DEPTH], small = last ? LAST : number;
	struct ibv_sge sge = { (uintptr_t)words, sizeof(memory.out[0]), mr->lkey };
	struct ibv_sge old = { (uintptr_t)&memory.fetched[number % DEPTH], sizeof(uint64_t), mr->lkey };
	struct ibv_send_wr wr = { .wr_id = number, .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND }, *bad;
	struct ibv_send_wr add = {
		.next = &wr,
		.sg_list = &old,
		.num_sge = 1,
		.opcode = IBV_WR_ATOMIC_FETCH_AND_ADD,
		.wr.atomic = { peer.address + offsetof(__typeof__(memory), counter), 1, 0, peer.rkey },
	};

	for (int i = 0; i < WORDS; i++)
		words[i] = number + i;
	memory.fetched[number % DEPTH] = LAST;
	if (last || number % SIGNAL_EVERY == SIGNAL_EVERY - 1)
		wr.send_flags = IBV_SEND_SIGNALED;
	if (last || number % 4 == 1) {
		sge = (struct ibv_sge){ .addr = (uintptr_t)&small, .length = sizeof(small) };
		wr.send_flags |= IBV_SEND_INLINE;
	} else if (number % 4 == 2) {
		wr.opcode = IBV_WR_RDMA_WRITE_WITH_IMM;
		wr.imm_data = number;
		wr.wr.rdma.remote_addr = peer.address + (uintptr_t)memory.written[number % (4 * DEPTH)] - (uintptr_t)&memory;
		wr.wr.rdma.rkey = peer.rkey;
	}
	CHECK(!ibv_post_send(qp, !last && number % 4 == 3 ? &add : &wr, &bad));
	*(volatile uint64_t *)&small = 0;
}

/* False for the last. */
static bool check_message(const struct ibv_wc *wc, uint64_t number)
{
	const bool is_write = wc->opcode == IBV_WC_RECV_RDMA_WITH_IMM;
	const uint64_t *words = is_write ? memory.written[number % (4 * DEPTH)] : memory.in[number % DEPTH];

	CHECK_EQUAL(wc->wr_id, number);
	if (words[0] == LAST)
		return false;
	CHECK(is_write == (number % 4 == 2) && (!is_write || wc->imm_data == (uint32_t)number));
	CHECK(wc->byte_len == (number % 4 == 1 ? 1 : WORDS) * sizeof(*words));
	for (unsigned i = 0; i < wc->byte_len / sizeof(*words); i++)
		CHECK_EQUAL(words[i], number + i);
	return true;
}

int main(int argc, char **argv)
{
	const char *name = argc > 2 ? "sequence client" : "sequence server";
	struct ibv_context *context = ibv_open_device(*ibv_get_device_list(NULL));
	struct ibv_pd *pd = ibv_alloc_pd(context);
	/* Room for what is signalled and no more, so the library must find its own for the rest. */
	struct ibv_cq *cq = ibv_create_cq(context, DEPTH + DEPTH / SIGNAL_EVERY + 1, NULL, NULL, 0);
	struct ibv_qp_init_attr init = {
		.send_cq = cq, .recv_cq = cq, .cap = { 2 * DEPTH, DEPTH, 1, 1, 8 }, .qp_type = IBV_QPT_RC
	};
	uint64_t sent = 0, completed = 0, received = 0, sent_by_peer;
	bool sending = true, receiving = true;
	int fd = side_channel(argv[2], argv[1]);
	struct endpoint own;
	pthread_t thread;

	CHECK((mr = ibv_reg_mr(pd, &memory, sizeof(memory), ALL_ACCESS)) && (qp = ibv_create_qp(pd, &init)));
	own = (struct endpoint){ .address = (uintptr_t)&memory, .qp_number = qp->qp_num, .rkey = mr->rkey };
	CHECK(!ibv_query_gid(context, 1, GID_INDEX, &own.gid));
	exchange(fd, &own, &peer, sizeof(own));
	walk_to_rts(ibv_modify_qp, qp, &peer);
	exchange(fd, &sent, &sent_by_peer, sizeof(sent));
	CHECK(!sem_init(&consumed, 0, DEPTH) && !pthread_create(&thread, NULL, replenish, NULL));

	while (sending || receiving || completed < sent) {
		const bool finish = report(name, received);
		struct ibv_wc wcs[8];
		int count;

		for (; sending && sent - completed < DEPTH; sent++) {
			post_message(sent, finish);
			sending = !finish;
		}
		CHECK((count = ibv_poll_cq(cq, 8, wcs)) >= 0);
		usleep(50000); /* a slow receiver keeps its peer's sends in flight, and spares the processor */
		for (struct ibv_wc *wc = wcs; wc < wcs + count; wc++) {
			CHECK(wc->status == IBV_WC_SUCCESS && wc->qp_num == own.qp_number);
			if (wc->opcode & IBV_WC_RECV) {
				CHECK(receiving);
				receiving = check_message(wc, received++);
				sem_post(&consumed);
				continue;
			}
			CHECK(wc->wr_id == completed + SIGNAL_EVERY - 1 || (!sending && wc->wr_id == sent - 1));
			for (; completed <= wc->wr_id; completed++)
				/* When it repeats packets, Soft-RoCE may complete an atomic and not store its result. */
				if (memory.fetched[completed % DEPTH] != LAST)
					CHECK_EQUAL(memory.fetched[completed % DEPTH], completed / 4);
		}
	}
	exchange(fd, &sent, &sent_by_peer, sizeof(sent));
	CHECK(received == sent_by_peer && memory.counter == (received - 1) / 4);
	printf("%s checked %lu\n", name, received);
	return 0;
}
