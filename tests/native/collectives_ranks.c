/*
 * Three ranks in one process. Two of them shrink their communicator to leave the third out, and then all
 * three split it. With AS_NCCL this is the library that they call, whose communicators only know their size.
 */
#include <stdio.h>
#include <stdlib.h>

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
	return make(comm, key, parent->size);
}

int ncclCommShrink(struct comm *parent, int *excluded, int count, struct comm **comm, void *config, int flags)
{
	return make(comm, parent->rank, parent->size - count);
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
int main(void)
{
	for (int rank = 0, excluded = 2; rank < 3; rank++) {
		struct comm *world, *child;

		if (ncclCommInitRank(&world, 3, (struct unique_id){ "world" }, rank) ||
		    (rank != excluded && ncclCommShrink(world, &excluded, 1, &child, NULL, 0)) ||
		    ncclCommSplit(world, 0, rank, &child, NULL))
			return 1;
	}
	puts("ready");
	fflush(stdout);
	return getchar() != EOF;
}
#endif
