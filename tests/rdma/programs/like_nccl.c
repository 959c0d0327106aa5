/*
 * like_nccl PORT [HOST]: loads verbs and moves data the way NCCL's InfiniBand transport does. It is
 * not linked with libibverbs. The receiver offers a buffer by writing its address and key into the
 * sender's memory; the sender answers with an unsignalled write and a write with immediate data. A
 * thread blocks on asynchronous events, and a forked child holds on to whatever it inherited.
 *
 * One of the two buffers is registered anew each round, and a second connection is made every few
 * rounds, so new objects keep mixing with restored ones. With $FAKE_CUDA, the other is "GPU memory".
 */
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <sys/prctl.h>

#include "link.h"

#define WORDS 2048

#undef ibv_reg_mr
#define VERBS(X)                                                                                        \
	X(ibv_get_device_list) X(ibv_open_device) X(ibv_get_async_event) X(ibv_ack_async_event)         \
	X(ibv_query_gid) X(ibv_alloc_pd) X(ibv_reg_mr) X(ibv_dereg_mr) X(ibv_create_cq) X(ibv_create_qp) \
	X(ibv_destroy_qp) X(ibv_modify_qp) X(ibv_fork_init)
#define POINTER(name) __typeof__(name) *name;
static struct { VERBS(POINTER) } verbs;

static struct offer {
	uint64_t address, rkey, round;
} volatile offered;
static uint64_t source[WORDS], host_buffer[WORDS], gpu_buffer[WORDS];
static struct ibv_context *context;
static struct ibv_pd *pd;
static struct ibv_cq *cq;

static void *watch_events(void *unused)
{
	struct ibv_async_event event;

	for (;;) {
		CHECK(!verbs.ibv_get_async_event(context, &event));
		CHECK(event.event_type == IBV_EVENT_COMM_EST);
		verbs.ibv_ack_async_event(&event);
	}
	return unused;
}

static struct ibv_qp *connect_qp(int fd, struct endpoint own, struct endpoint *peer)
{
	struct ibv_qp_init_attr init = { .send_cq = cq, .recv_cq = cq, .cap = { 8, 8, 1, 1, 64 }, .qp_type = IBV_QPT_RC };
	struct ibv_qp *qp = verbs.ibv_create_qp(pd, &init);
	char ready = 0;

	CHECK(qp && !verbs.ibv_query_gid(context, 1, GID_INDEX, &own.gid));
	own.qp_number = qp->qp_num;
	exchange(fd, &own, peer, sizeof(own));
	walk_to_rts(verbs.ibv_modify_qp, qp, peer);
	exchange(fd, &ready, &ready, 1);
	return qp;
}

static void post_write(struct ibv_qp *qp, enum ibv_wr_opcode opcode, int flags, struct ibv_sge sge, uint64_t address,
		       uint32_t rkey)
{
	struct ibv_send_wr *bad, wr = {
		.sg_list = &sge, .num_sge = !!sge.length, .opcode = opcode, .send_flags = flags, .wr.rdma = { address, rkey }
	};

	CHECK(!qp->context->ops.post_send(qp, &wr, &bad));
}

static void move_one_buffer(struct ibv_qp *qp, const struct endpoint *peer, struct ibv_mr *from, struct ibv_mr *to,
			    uint64_t round)
{
	struct offer offer = { (uintptr_t)to->addr, to->rkey, round };
	struct ibv_recv_wr receive = { 0 }, *bad;
	struct ibv_wc wc;

	CHECK(!qp->context->ops.post_recv(qp, &receive, &bad));
	post_write(qp, IBV_WR_RDMA_WRITE, IBV_SEND_INLINE, (struct ibv_sge){ (uintptr_t)&offer, sizeof(offer), 0 },
		   peer->address, peer->rkey);
	while (offered.round != round)
		usleep(50000);
	offer = offered;
	for (int i = 0; i < WORDS; i++)
		source[i] = round * i;
	post_write(qp, IBV_WR_RDMA_WRITE, 0, (struct ibv_sge){ (uintptr_t)source, sizeof(source), from->lkey },
		   offer.address, offer.rkey);
	post_write(qp, IBV_WR_RDMA_WRITE_WITH_IMM, IBV_SEND_SIGNALED, (struct ibv_sge){ 0 }, offer.address, offer.rkey);
	for (int completions = 0; completions < 2;)
		if (cq->context->ops.poll_cq(cq, 1, &wc)) {
			CHECK(wc.status == IBV_WC_SUCCESS && wc.qp_num == qp->qp_num);
			completions++;
		} else {
			usleep(50000);
		}
	for (int i = 0; i < WORDS; i++)
		CHECK(((uint64_t *)to->addr)[i] == round * i);
}

int main(int argc, char **argv)
{
	const char *name = argc > 2 ? "like_nccl client" : "like_nccl server";
	void *library = dlopen("libibverbs.so.1", RTLD_NOW);
	struct ibv_mr *offers, *from, *gpu;
	struct ibv_qp *first, *second = NULL;
	struct endpoint own, peer;
	bool finish = false, peer_finishes = false;
	uint64_t round = 0;
	pthread_t thread;
	int fd;

#define LOAD(name) CHECK(verbs.name = argc > 2 ? dlsym(library, #name) : dlvsym(library, #name, "IBVERBS_1.1"));
	VERBS(LOAD)
	if (getenv("FAKE_CUDA")) {
		void (*claim)(void *, size_t) = dlsym(dlopen(getenv("FAKE_CUDA"), RTLD_NOW), "claim_as_gpu_memory");

		claim(gpu_buffer, sizeof(gpu_buffer));
	}
	CHECK(!verbs.ibv_fork_init() && (context = verbs.ibv_open_device(*verbs.ibv_get_device_list(NULL))));
	CHECK((pd = verbs.ibv_alloc_pd(context)) && (cq = verbs.ibv_create_cq(context, 16, NULL, NULL, 0)));
	CHECK(!pthread_create(&thread, NULL, watch_events, NULL));
	if (!fork()) {
		prctl(PR_SET_PDEATHSIG, SIGKILL);
		for (;;)
			pause();
	}
	CHECK(offers = verbs.ibv_reg_mr(pd, (void *)&offered, sizeof(offered), ALL_ACCESS));
	CHECK(from = verbs.ibv_reg_mr(pd, source, sizeof(source), 0));
	CHECK(gpu = verbs.ibv_reg_mr(pd, gpu_buffer, sizeof(gpu_buffer), ALL_ACCESS));
	own = (struct endpoint){ .address = (uintptr_t)&offered, .rkey = offers->rkey };
	fd = side_channel(argv[2], argv[1]);
	first = connect_qp(fd, own, &peer);

	while (!finish && !peer_finishes) {
		struct ibv_mr *fresh = verbs.ibv_reg_mr(pd, host_buffer, sizeof(host_buffer), ALL_ACCESS);

		if (round % 16 == 0) {
			CHECK(!second || !verbs.ibv_destroy_qp(second));
			second = connect_qp(fd, own, &peer);
		}
		CHECK(fresh);
		for (int i = 0; i < 4; i++)
			move_one_buffer(i / 2 ? first : second, &peer, from, i % 2 ? fresh : gpu, ++round);
		CHECK(!verbs.ibv_dereg_mr(fresh));
		finish = report(name, round);
		exchange(fd, &finish, &peer_finishes, 1);
	}
	printf("%s checked %lu\n", name, round);
	return 0;
}
