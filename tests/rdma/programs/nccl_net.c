/*
 * NCCL's own InfiniBand transport, on host memory and with no GPU. $NCCL names the library. It does not export the
 * transport's table, so $NCCL_NET_DISTANCE says how far that lies from ncclGetVersion.
 */
#include <dlfcn.h>

#include "rounds.h"

enum { HOST_MEMORY = 1, HANDLE_BYTES = 128 };

/* Version 12 of NCCL's interface to networks, as far as it is used here. */
static const struct {
	const char *name;
	int (*init)(void **context, uint64_t id, const int *traffic_class, void *log, void *profile);
	int (*count_devices)(int *count);
	void *get_properties;
	int (*listen)(void *context, int device, void *handle, void **listener);
	int (*connect)(void *context, int device, void *handle, void **sender, void **offload);
	int (*accept)(void *listener, void **receiver, void **offload);
	int (*register_memory)(void *end, void *memory, size_t size, int type, void **region);
	void *register_dmabuf, *deregister;
	int (*send)(void *sender, void *data, size_t size, int tag, void *region, void *profile, void **request);
	int (*receive)(void *receiver, int count, void **data, size_t *sizes, int *tags, void **regions, void **profiles,
		       void **request);
	void *flush;
	int (*test)(void *request, int *done, int *sizes);
	void *close_sender, *close_receiver;
	int (*close_listener)(void *listener);
} *net;

static void *context;

struct session {
	uint64_t out[WORDS], in[WORDS];
	void *sender, *receiver, *out_region, *in_region;
};

static struct session *open_session(void)
{
	struct session *session = calloc(1, sizeof(*session));
	char own[HANDLE_BYTES] = "", peer[HANDLE_BYTES];
	void *listener, *offload = NULL;

	CHECK(!net->listen(context, 0, own, &listener));
	exchange(channel, own, peer, sizeof(own));
	for (; !session->sender || !session->receiver; rest()) {
		CHECK(session->sender || !net->connect(context, 0, peer, &session->sender, &offload));
		CHECK(session->receiver || !net->accept(listener, &session->receiver, &offload));
	}
	CHECK(!net->close_listener(listener));
	CHECK(!net->register_memory(session->sender, session->out, sizeof(session->out), HOST_MEMORY, &session->out_region));
	CHECK(!net->register_memory(session->receiver, session->in, sizeof(session->in), HOST_MEMORY, &session->in_region));
	return session;
}

static void do_round(struct session *session, uint64_t round)
{
	void *sending = NULL, *receiving = NULL;
	int sent = 0, received = 0, size = 0;

	for (size_t i = 0; i < WORDS; i++)
		session->out[i] = word_of(is_client, round, i);
	/* Either call may put the work off, and then gives no request. */
	for (; !sent || !received; rest()) {
		CHECK(receiving || !net->receive(session->receiver, 1, &(void *){ session->in }, &(size_t){ sizeof(session->in) },
						 &(int){ 0 }, &session->in_region, &(void *){ NULL }, &receiving));
		CHECK(sending || !net->send(session->sender, session->out, sizeof(session->out), 0, session->out_region, NULL,
					    &sending));
		CHECK(!sending || sent || !net->test(sending, &sent, &(int){ 0 }));
		CHECK(!receiving || received || !net->test(receiving, &received, &size));
	}
	CHECK(size == sizeof(session->in));
	for (size_t i = 0; i < WORDS; i++)
		CHECK_EQUAL(session->in[i], word_of(!is_client, round, i));
}

int main(int argc, char **argv)
{
	void *library = dlopen(getenv("NCCL"), RTLD_NOW);
	int devices = 0;

	CHECK(argc > 1 && library);
	net = (void *)((char *)dlsym(library, "ncclGetVersion") + atol(getenv("NCCL_NET_DISTANCE")));
	CHECK(!strcmp(net->name, "IB") && !net->init(&context, 1, &(int){ -1 }, NULL, NULL));
	CHECK(!net->count_devices(&devices) && devices);
	return run_rounds("nccl", argv);
}
