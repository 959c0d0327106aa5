/* Reaches NCCL as PyTorch does: from a library that links it and that Python loads with RTLD_LOCAL.
 * It is also built with NCCL inside it, hidden and stripped. */
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

struct unique_id { char bytes[128]; };
enum { UINT64 = 5, SUM = 0 };

int ncclCommInitRank(void **, int, struct unique_id, int);
int ncclCommSplit(void *, int, int, void **, void *);
int ncclCommDestroy(void *);
int ncclAllReduce(const void *, void *, size_t, int, int, void *, void *);
int ncclSend(const void *, size_t, int, int, void *, void *);
int ncclRecv(void *, size_t, int, int, void *, void *);
int ncclGroupStart(void);
int ncclGroupEnd(void);

#pragma GCC visibility push(default)

void *stream;

int join(void **comm, const char *path, int rank, int size)
{
	struct unique_id id = { "" };
	snprintf(id.bytes, sizeof id.bytes, "%s", path);
	return ncclCommInitRank(comm, size, id, rank);
}

int split(void **comm, void *parent, int new_rank) { return ncclCommSplit(parent, 0, new_rank, comm, NULL); }

int destroy(void *comm) { return ncclCommDestroy(comm); }

int all_reduce(void *comm, uint64_t *value) { return ncclAllReduce(value, value, 1, UINT64, SUM, comm, stream); }

int send_to(void *comm, int peer) { return ncclSend(&peer, 1, UINT64, peer, comm, stream); }

int receive_from(void *comm, int peer) { return ncclRecv(&peer, 1, UINT64, peer, comm, stream); }

int exchange(void *comm, int to, int from)
{
	return ncclGroupStart() ?: send_to(comm, to) ?: receive_from(comm, from) ?: ncclGroupEnd();
}
