/*
 * The thread that drives the network. It never calls CUDA, so no gate holds it, and it never stops polling
 * host cuMem: its own kernels write there, and so do those of the rank before it.
 */
#include "library.h"

static struct fifo { _Atomic uint64_t posted, posted_by_neighbour, done; } *own, *next;
static struct net_buffers *net;
static _Atomic bool stopping;
static pthread_t thread;

static void *run(void *unused)
{
	for (uint64_t sent = 0, done = 0; !stopping; rest()) {
		CHECK_EQUAL(own->done, done);
		if (own->posted > sent && own->posted_by_neighbour > sent) {
			sent++;
			if (net)
				net_send(sent);
		}
		own->done = done = net ? net_progress() : sent;
	}
	return unused;
}

void progress_start(bool with_net)
{
	const uint64_t handle = create(AT_HOST_NUMA);

	own = memset(map(handle, AT_HOST_NUMA), 0, sizeof *own);
	proxy_offer(FIFO, handle);
	next = map(proxy_import((device + 1) % GPUS, FIFO), AT_HOST_NUMA);
	net = with_net ? net_connect(node == 0) : NULL;
	CHECK(!pthread_create(&thread, NULL, run, NULL));
}

/* Stands for a kernel. */
static void post_and_wait(void *number)
{
	own->posted = next->posted_by_neighbour = (uintptr_t)number;
	while (own->done < (uintptr_t)number)
		rest();
}

/* Adds the other node's sum, if there is another node. */
void progress_exchange(void *sum)
{
	static uint64_t number;

	if (net)
		launch("copy_bytes", net->sent, sum, BYTES);
	CU(cuLaunchHostFunc, NULL, post_and_wait, ++number);
	if (net)
		launch("add_words", sum, net->received[number % 2], WORDS);
}

void progress_stop(void)
{
	stopping = true;
	pthread_join(thread, NULL);
	if (net)
		net_free();
	free_mapped(next);
	free_mapped(own);
}
