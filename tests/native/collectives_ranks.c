/*
 * Four ranks in one process. Each argument makes communicators from their common one: a list of digits
 * shrinks it to leave those ranks out, and `split` splits it. At `slip` rank 0 makes calls that NCCL rejects,
 * and at `later` they go on with the child of a non-blocking split. `take_part` has the other steps.
 * With AS_NCCL this is the library that they call, whose communicators only know their size.
 */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define RANKS 4
enum { INVALID_ARGUMENT = 4, IN_PROGRESS = 7 };

struct unique_id {
	char bytes[128];
};

struct comm {
	int rank, size;
};

int ncclCommInitRank(struct comm **comm, int size, struct unique_id id, int rank);
int ncclCommSplit(struct comm *parent, int color, int key, struct comm **comm, void *config);
int ncclCommShrink(struct comm *parent, int *excluded, int count, struct comm **comm, void *config, int flags);
int ncclCommGrow(struct comm *parent, int size, void *id, int rank, struct comm **comm, void *config);
int ncclGroupStart(void), ncclGroupEnd(void), ncclCommDestroy(struct comm *comm);
int ncclSignal(int peer, int index, int context, unsigned flags, struct comm *comm, void *stream);
int ncclPutSignal(void *in, size_t count, int type, int peer, void *window, size_t offset, int index, int context,
		  unsigned flags, struct comm *comm, void *stream);
int ncclWaitSignal(int count, int (*signals)[4], struct comm *comm, void *stream);

#ifdef AS_NCCL
#pragma GCC diagnostic ignored "-Wunused-parameter"

static int make(struct comm **comm, int rank, int size)
{
	*(*comm = malloc(sizeof(**comm))) = (struct comm){ rank, size };
	return 0;
}

int ncclCommInitRank(struct comm **comm, int size, struct unique_id id, int rank)
{
	return make(comm, rank, size);
}

int ncclCommSplit(struct comm *parent, int color, int key, struct comm **comm, void *config)
{
	return !comm ? INVALID_ARGUMENT : make(comm, key, parent->size) ?: config ? IN_PROGRESS : 0;
}

int ncclCommShrink(struct comm *parent, int *excluded, int count, struct comm **comm, void *config, int flags)
{
	int rank = parent->rank;

	for (int i = 0; i < count; i++)
		rank -= excluded[i] < parent->rank;
	return !comm ? INVALID_ARGUMENT : make(comm, rank, parent->size - count);
}

int ncclCommGrow(struct comm *parent, int size, void *id, int rank, struct comm **comm, void *config)
{
	return make(comm, parent->rank, size);
}

/* With LINGER, the last rank's call never ends. */
static int end(struct comm *comm)
{
	if (getenv("LINGER") && comm->rank == RANKS - 1) {
		dprintf(STDOUT_FILENO, "ready\n");
		exit(getchar() != EOF);
	}
	return 0;
}

int ncclCommDestroy(struct comm *comm) { return end(comm); }
int ncclCommFinalize(struct comm *comm) { return end(comm); }
int ncclGroupStart(void) { return 0; }
int ncclGroupEnd(void) { return 0; }
int ncclCommWindowRegister(void) { return 0; }
int ncclCommSuspend(void) { return 0; }
int ncclCommResume(void) { return 0; }
int ncclCommRevoke(void) { return 0; }
int ncclDevCommCreate(void) { return 0; }
int ncclSignal(int peer, int index, int context, unsigned flags, struct comm *comm, void *stream) { return 0; }
int ncclWaitSignal(int count, int (*signals)[4], struct comm *comm, void *stream) { return 0; }

int ncclPutSignal(void *in, size_t count, int type, int peer, void *window, size_t offset, int index, int context,
		  unsigned flags, struct comm *comm, void *stream)
{
	return stream != comm;
}

int ncclCommUserRank(struct comm *comm, int *rank)
{
	*rank = comm->rank;
	return 0;
}

int ncclCommCount(struct comm *comm, int *size)
{
	*size = comm->size;
	return 0;
}
#else
static int take_part(struct comm **world, int rank, const char *step)
{
	const int count = strlen(step);
	int excluded[RANKS];
	static struct comm *children[RANKS][300];
	struct comm *child;
	int status = 0;

	if (!strncmp(step, "nccl", 4))
		return ((int (*)(void *, long))dlsym(RTLD_DEFAULT, step))(*world, 0);
	if (!strcmp(step, "grow"))
		return ncclCommGrow(*world, RANKS + 1, NULL, -1, &child, NULL);
	if (!strcmp(step, "signal"))
		return !rank && ncclSignal(1, 0, 0, 0, *world, NULL);
	if (!strcmp(step, "put"))
		return !rank && ncclPutSignal(NULL, 0, 0, 1, NULL, 0, 0, 0, 0, *world, *world);
	if (!strcmp(step, "await-two"))
		return rank == 1 && ncclWaitSignal(1, (int[][4]){ { 2, 0 } }, *world, NULL);
	if (!strcmp(step, "abort"))
		return rank != 3 && ncclCommShrink(*world, (int[]){ 3 }, 1, &child, NULL, 1);
	if (!strcmp(step, "grouped"))
		return ncclGroupStart() || ncclCommSplit(*world, 0, rank, &child, NULL) || ncclGroupEnd();
	if (!strcmp(step, "reused")) {
		struct comm *first = (ncclCommSplit(*world, 0, rank, &child, "non-blocking"), child);

		ncclCommSplit(*world, 0, rank, &child, "non-blocking");
		return take_part(&first, rank, "ncclCommResume") || take_part(&child, rank, "ncclCommResume");
	}
	if (!strcmp(step, "churn")) {
		for (struct comm **place = children[rank]; place < children[rank] + 300; place++) {
			ncclGroupStart();
			ncclCommSplit(*world, 0, rank, place, NULL);
			status |= ncclGroupEnd() || ncclCommDestroy(*place);
		}
		return status;
	}
	if (!strcmp(step, "split"))
		return ncclCommSplit(*world, 0, rank, &child, NULL);
	if (!strcmp(step, "later"))
		return ncclCommSplit(*world, 0, rank, world, "non-blocking") != IN_PROGRESS;
	if (!strcmp(step, "slip"))
		return !rank && (!ncclCommSplit(*world, 0, rank, NULL, NULL) ||
				 !ncclCommShrink(*world, (int[]){ 3 }, 1, NULL, NULL, 0));
	for (int i = 0; i < count; i++)
		excluded[(i + rank) % count] = step[i] - '0'; /* each in an order of its own */
	return !strchr(step, '0' + rank) && ncclCommShrink(*world, excluded, count, &child, NULL, 0);
}

int main(int count, char **steps)
{
	static struct comm *worlds[RANKS];

	for (int rank = 0; rank < RANKS; rank++) {
		if (ncclCommInitRank(&worlds[rank], RANKS, (struct unique_id){ "world" }, rank))
			return 1;
		for (int i = 1; i < count; i++)
			if (take_part(&worlds[rank], rank, steps[i]))
				return 1;
	}
	puts("ready");
	fflush(stdout);
	return getchar() != EOF;
}
#endif
