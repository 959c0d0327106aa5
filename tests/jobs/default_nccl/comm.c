/* NCCL's own functions. Like NCCL, it sums through multicast if the device says that it has that. */
#include "library.h"

enum { HAS_MULTICAST = 132, INVALID_ARGUMENT = 4 };

int node;
static struct comm { int size, rank; bool nvls; } only;

int ncclCommInitRank(void **comm, int size, struct unique_id id, int rank)
{
	driver_start();
	only = (struct comm){ size, rank, device_has(HAS_MULTICAST) };
	node = rank / GPUS;
	proxy_start(id.text);
	p2p_connect();
	if (only.nvls)
		nvls_connect();
	progress_start(size > GPUS);
	printf("rank %d sums by %s\n", rank, only.nvls ? "NVLS" : "P2P");
	fflush(stdout);
	*comm = &only;
	return 0;
}

int ncclCommCount(const struct comm *comm, int *size) { return *size = comm->size, 0; }

int ncclCommUserRank(const struct comm *comm, int *rank) { return *rank = comm->rank, 0; }

/* The one before must have ended. */
int ncclAllReduce(const void *in, void *out, size_t count, int type, int operation, void *comm, void *stream)
{
	static unsigned calls;
	const int turn = calls++ % GPUS;

	if (count != WORDS || type != 5 || operation || comm != &only || stream)
		return INVALID_ARGUMENT;
	p2p_reconnect(turn);
	if (only.nvls && calls % 2)
		nvls_sum(in, out, turn == device);
	else
		p2p_sum(in, out);
	progress_exchange(out);
	return 0;
}

int ncclCommDestroy(void *comm)
{
	p2p_barrier();
	CU(cuStreamSynchronize, NULL);
	progress_stop();
	if (only.nvls)
		nvls_free();
	p2p_free();
	return comm == &only ? 0 : INVALID_ARGUMENT;
}
