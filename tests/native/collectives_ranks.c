/*
 * Four ranks in one process. Each argument makes communicators from their common one: a list of digits
 * shrinks it to leave those ranks out, and `split` splits it. At `slip` rank 0 makes calls that NCCL rejects,
 * and at `later` they go on with the child of a non-blocking split.
 * With AS_NCCL this is the library that they call, whose communicators only know their size.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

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
	struct comm *child;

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
