/*
 * Uses the verbs library over the null provider, and takes commands on its standard input:
 *
 *   stream   starts threads that post, poll, and make and destroy objects, checking every message
 *   count    prints how many messages have been checked
 *   measure  posts and polls a fixed number of sends on this thread
 *   restore  puts a placeholder in place of the device, as CRIU does
 */
#include <dlfcn.h>
#include <stdatomic.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>

#include "../rdma/programs/link.h"

#define DEPTH 32
#define STREAMS 2
#define MEASURED 1000

struct stream {
	struct ibv_qp *from, *to;
	struct ibv_mr *mr;
	uint64_t out[DEPTH], in[DEPTH];
	atomic_ulong completed, received;
};

static struct ibv_pd *pd;
static struct ibv_cq *send_cq;
static struct stream streams[STREAMS];
static atomic_ulong churned;

static void post_receive(struct stream *stream, uint64_t number)
{
	struct ibv_sge sge = { (uintptr_t)&stream->in[number % DEPTH], 8, stream->mr->lkey };
	struct ibv_recv_wr wr = { .wr_id = number, .sg_list = &sge, .num_sge = 1 }, *bad;

	CHECK(!ibv_post_recv(stream->to, &wr, &bad));
}

static void post_number(struct stream *stream, uint64_t number, unsigned flags)
{
	struct ibv_sge sge = { (uintptr_t)&stream->out[number % DEPTH], 8, stream->mr->lkey };
	struct ibv_send_wr *bad, wr = {
		.wr_id = number, .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND, .send_flags = flags
	};

	stream->out[number % DEPTH] = number;
	CHECK(!ibv_post_send(stream->from, &wr, &bad));
	if (flags & IBV_SEND_INLINE)
		stream->out[number % DEPTH] = 0;
}

static void open_stream(struct stream *stream, struct ibv_cq *sends, struct ibv_cq *receives)
{
	struct ibv_qp_init_attr init = {
		.send_cq = sends, .recv_cq = receives, .cap = { DEPTH, DEPTH, 1, 1, 8 }, .qp_type = IBV_QPT_RC
	};
	const union ibv_gid own = { .raw = { 0xfe, 0x80, [15] = 1 } };

	CHECK(stream->mr = ibv_reg_mr(pd, stream, sizeof(*stream), IBV_ACCESS_LOCAL_WRITE));
	CHECK((stream->from = ibv_create_qp(pd, &init)) && (stream->to = ibv_create_qp(pd, &init)));
	walk_to_rts(ibv_modify_qp, stream->from, &(struct endpoint){ .gid = own, .qp_number = stream->to->qp_num });
	walk_to_rts(ibv_modify_qp, stream->to, &(struct endpoint){ .gid = own, .qp_number = stream->from->qp_num });
}

/* Every sender polls the one queue, and so takes the others' completions too. */
static void *send_forever(void *argument)
{
	struct stream *stream = argument;
	struct ibv_wc wc;

	for (uint64_t number = 0;; number++) {
		while (number - stream->completed >= DEPTH) {
			if (!ibv_poll_cq(send_cq, 1, &wc))
				usleep(100);
			else
				for (struct stream *owner = streams; owner < streams + STREAMS; owner++)
					if (wc.qp_num == owner->from->qp_num) {
						CHECK(wc.status == IBV_WC_SUCCESS && wc.wr_id % 8 == 7);
						owner->completed += 8;
					}
		}
		post_number(stream, number, (number % 8 == 7 ? IBV_SEND_SIGNALED : 0) | (number % 3 ? 0 : IBV_SEND_INLINE));
	}
	return NULL;
}

static void *receive_forever(void *argument)
{
	struct stream *stream = argument;
	struct ibv_wc wcs[4];

	for (uint64_t number = 0; number < DEPTH; number++)
		post_receive(stream, number);
	for (;;) {
		const int count = ibv_poll_cq(stream->to->recv_cq, 4, wcs);

		if (!count)
			usleep(100);
		for (int i = 0; i < count; i++) {
			const uint64_t number = stream->received++;

			CHECK(wcs[i].status == IBV_WC_SUCCESS && wcs[i].qp_num == stream->to->qp_num);
			CHECK_EQUAL(wcs[i].wr_id, number);
			CHECK_EQUAL(stream->in[number % DEPTH], number);
			post_receive(stream, number + DEPTH);
		}
	}
	return NULL;
}

static void send_one(struct stream *stream, uint64_t number)
{
	struct ibv_wc wc;

	post_receive(stream, number);
	post_number(stream, number, IBV_SEND_SIGNALED);
	for (int completions = 0; completions < 2; completions += ibv_poll_cq(stream->from->send_cq, 1, &wc))
		;
	CHECK_EQUAL(stream->in[number % DEPTH], number);
}

static void measure(struct stream *stream)
{
	for (int i = 0; i < MEASURED; i++)
		send_one(stream, i);
}

static void *churn_forever(void *cq)
{
	for (;; usleep(1000)) {
		struct stream stream;

		open_stream(&stream, cq, cq);
		for (struct stream *old = streams; old < streams + STREAMS; old++)
			CHECK(stream.mr->lkey != old->mr->lkey && stream.from->qp_num != old->from->qp_num);
		send_one(&stream, ++churned);
		CHECK(!ibv_destroy_qp(stream.from) && !ibv_destroy_qp(stream.to) && !ibv_dereg_mr(stream.mr));
	}
	return NULL;
}

int main(void)
{
	struct ibv_context *context = ibv_open_device(*ibv_get_device_list(NULL));
	struct ibv_cq *own_cq = ibv_create_cq(context, 2, NULL, NULL, 0);
	struct stream measured;
	pthread_t thread;
	char line[32];

	pd = ibv_alloc_pd(context);
	send_cq = ibv_create_cq(context, STREAMS * DEPTH / 8, NULL, NULL, 0);
	open_stream(&measured, own_cq, own_cq);
	for (struct stream *stream = streams; stream < streams + STREAMS; stream++)
		open_stream(stream, send_cq, ibv_create_cq(context, DEPTH, NULL, NULL, 0));
	while (fgets(line, sizeof(line), stdin)) {
		unsigned long count = churned;

		for (struct stream *stream = streams; stream < streams + STREAMS; stream++) {
			count = stream->received < count ? stream->received : count;
			if (!strcmp(line, "stream\n"))
				CHECK(!pthread_create(&thread, NULL, send_forever, stream) &&
				      !pthread_create(&thread, NULL, receive_forever, stream));
		}
		if (!strcmp(line, "stream\n"))
			CHECK(!pthread_create(&thread, NULL, churn_forever, own_cq));
		if (!strcmp(line, "measure\n"))
			measure(&measured);
		if (!strcmp(line, "restore\n")) {
			const atomic_int *device = dlsym(dlopen("libibverbs.so.1", RTLD_NOW), "null_provider_fd");
			const int placeholder = eventfd(0, 0);

			/* Past ThreadSanitizer, which cannot see that the test orders this before the rebuild. */
			syscall(SYS_dup3, placeholder, *device, 0);
			close(placeholder);
		}
		printf("%lu\n", count);
		fflush(stdout);
	}
	_exit(0);
}
