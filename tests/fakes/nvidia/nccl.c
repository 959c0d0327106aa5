/* NCCL as far as a cut is concerned: a call returns at once, and its work occupies the stream until the
 * peers have made theirs. Ranks meet in a file, whose path is the unique id. Values are one uint64_t. */
#include "fake.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define RANKS 8
#define GROUP 32

struct meeting {
	_Atomic uint64_t joined, reduced[RANKS], values[2][RANKS], sent[RANKS][RANKS], received[RANKS][RANKS];
};
struct unique_id { char path[128]; };
struct comm { struct unique_id id; struct meeting *meeting; int rank, size, splits; };
struct operation {
	enum { REDUCE, SEND, RECEIVE } kind;
	struct comm *comm;
	int peer;
	const uint64_t *in;
	uint64_t *out, number;
};
struct group { void *stream; int count, captured; struct operation operations[GROUP]; };

static __thread struct group *open_group;
static __thread int depth;

static void wait_for(_Atomic uint64_t *counter, uint64_t value)
{
	while (*counter < value)
		usleep(200);
}

static void run(void *argument)
{
	struct group *group = argument;
	struct operation *end = group->operations + group->count;

	for (struct operation *o = group->operations; o < end; o++) {
		struct meeting *m = o->comm->meeting;
		int me = o->comm->rank;
		if (o->kind == REDUCE)
			m->values[(m->reduced[me] + 1) % 2][me] = *o->in;
		o->number = ++*(o->kind == REDUCE ? &m->reduced[me] :
				o->kind == SEND	  ? &m->sent[me][o->peer] : &m->received[o->peer][me]);
	}
	for (struct operation *o = group->operations; o < end; o++) {
		struct meeting *m = o->comm->meeting;
		int me = o->comm->rank;
		if (o->kind != REDUCE) {
			wait_for(o->kind == SEND ? &m->received[me][o->peer] : &m->sent[o->peer][me], o->number);
			continue;
		}
		*o->out = 0;
		for (int rank = 0; rank < o->comm->size; rank++) {
			wait_for(&m->reduced[rank], o->number);
			*o->out += m->values[o->number % 2][rank];
		}
	}
	if (!group->captured)
		free(group);
}

int cuLibraryGetKernel(void **kernel, void (*library)(void *), const char *name);
int cuKernelGetFunction(void **function, void *kernel);
int cuStreamGetCaptureInfo_v2(void *stream, int *state, void *id, void *graph);
int cuLaunchKernelEx(const void *configuration, void *function, void **arguments, void **extra);

static int launch(struct group *group)
{
	const struct { unsigned shape[7]; void *stream; } configuration = { .stream = group->stream };
	static void *kernel, *function;

	if (!function) {
		cuLibraryGetKernel(&kernel, run, "_Z21ncclDevKernel_Generic24ncclDevKernelArgsStorageILm4096EE");
		cuKernelGetFunction(&function, kernel);
	}
	cuStreamGetCaptureInfo_v2(group->stream, &group->captured, NULL, NULL);
	return cuLaunchKernelEx(&configuration, function, (void *[]){ &group }, NULL);
}

int ncclGroupStart(void)
{
	if (!depth++)
		open_group = calloc(1, sizeof *open_group);
	return OK;
}

int ncclGroupEnd(void) { return --depth ? OK : launch(open_group); }

/* Through the exported names, which a preloaded library sees, as some of NCCL's own calls go. */
static int enqueue(struct operation operation, void *stream)
{
	ncclGroupStart();
	open_group->stream = stream;
	open_group->operations[open_group->count++] = operation;
	return ncclGroupEnd();
}

int ncclCommInitRank(struct comm **comm, int size, struct unique_id id, int rank)
{
	int fd = open(id.path, O_RDWR | O_CREAT, 0600);
	if (fd < 0 || ftruncate(fd, sizeof(struct meeting)))
		return 2;
	struct meeting *meeting = mmap(NULL, sizeof *meeting, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	close(fd);
	*comm = malloc(sizeof **comm);
	**comm = (struct comm){ id, meeting, rank, size, 0 };
	meeting->joined++;
	wait_for(&meeting->joined, size);
	return OK;
}

/* All ranks must give the same colour, and their keys are their new ranks. */
int ncclCommSplit(struct comm *parent, int color, int key, struct comm **comm, void *config)
{
	struct unique_id id = parent->id;
	sprintf(strchr(id.path, 0), ".%d.%d", parent->splits++, color);
	return config ? 4 : ncclCommInitRank(comm, parent->size, id, key);
}

int ncclCommDestroy(struct comm *comm)
{
	munmap(comm->meeting, sizeof *comm->meeting);
	free(comm);
	return OK;
}

int ncclCommCount(const struct comm *comm, int *size) { return *size = comm->size, OK; }

int ncclCommUserRank(const struct comm *comm, int *rank) { return *rank = comm->rank, OK; }

int ncclAllReduce(const void *in, void *out, size_t count, int type, int op, struct comm *comm, void *stream)
{
	if (count != 1 || type != 5 || op)
		return 4;
	return enqueue((struct operation){ .kind = REDUCE, .comm = comm, .in = in, .out = out }, stream);
}

int ncclSend(const void *in, size_t count, int type, int peer, struct comm *comm, void *stream)
{
	if (!in || count != 1 || type != 5)
		return 4;
	return enqueue((struct operation){ .kind = SEND, .comm = comm, .peer = peer }, stream);
}

int ncclRecv(void *out, size_t count, int type, int peer, struct comm *comm, void *stream)
{
	if (!out || count != 1 || type != 5)
		return 4;
	return enqueue((struct operation){ .kind = RECEIVE, .comm = comm, .peer = peer }, stream);
}

static _Atomic uint64_t proxy_steps;

static void *run_proxy(void *unused)
{
	for (char byte = 0; !usleep(5000); proxy_steps++)
		cuMemcpy(&byte, "", 1);
	return unused;
}

static void await_proxy(void *steps) { wait_for(&proxy_steps, proxy_steps + (uintptr_t)steps); }

/* Work that ends only after a proxy thread has made that many calls into the driver. */
int ncclFakeProxiedWork(uintptr_t steps)
{
	static pthread_t proxy;
	if (!proxy)
		pthread_create(&proxy, NULL, run_proxy, NULL);
	return cuLaunchHostFunc(NULL, await_proxy, (void *)steps);
}
