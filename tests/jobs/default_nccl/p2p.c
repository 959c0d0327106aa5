/* Every rank maps the inbox of every other on its node, and writes into it. */
#include "library.h"

static struct inbox { _Atomic uint64_t arrived[GPUS]; uint64_t words[GPUS][WORDS]; } *inboxes[GPUS];

void p2p_connect(void)
{
	const uint64_t handle = create(AT_DEVICE);

	inboxes[device] = map(handle, AT_DEVICE);
	CU(cuMemsetD8, inboxes[device], 0, sizeof **inboxes);
	CU(cuStreamSynchronize, NULL);
	proxy_offer(INBOX, handle);
	for (int peer = 0; peer < GPUS; peer++)
		p2p_reconnect(peer);
	/* A proxy that is asked for a later offer waits for it, and would keep this rank's inbox from the others. */
	p2p_barrier();
	CU(cuStreamSynchronize, NULL);
}

/* NCCL connects to a peer when it first needs to, which may be long after a restore. */
void p2p_reconnect(int peer)
{
	if (peer == device)
		return;
	if (inboxes[peer])
		free_mapped(inboxes[peer]);
	inboxes[peer] = map(proxy_import(peer, INBOX), AT_DEVICE);
}

/* Stands for a kernel that spins until its peers' kernels have got as far. */
static void meet(void *unused __attribute__((unused)))
{
	static uint64_t meetings;

	CHECK_EQUAL(inboxes[device]->arrived[device], meetings);
	meetings++;
	for (int peer = 0; peer < GPUS; peer++)
		inboxes[peer]->arrived[device] = meetings;
	for (int peer = 0; peer < GPUS; peer++)
		while (inboxes[device]->arrived[peer] < meetings)
			rest();
}

void p2p_barrier(void) { CU(cuLaunchHostFunc, NULL, meet, NULL); }

void p2p_sum(const void *in, void *out)
{
	for (int peer = 0; peer < GPUS; peer++)
		launch("copy_bytes", inboxes[peer]->words[device], in, BYTES);
	p2p_barrier();
	CU(cuMemsetD8, out, 0, BYTES);
	for (int peer = 0; peer < GPUS; peer++)
		launch("add_words", out, inboxes[device]->words[peer], WORDS);
	p2p_barrier();
}

void p2p_free(void)
{
	for (int peer = 0; peer < GPUS; peer++)
		free_mapped(inboxes[peer]);
}
