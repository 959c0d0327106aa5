/*
 * RANK=0 rank FOLDER SIZE: sums over all ranks at every step, and checks each sum. The total of all steps so
 * far lives only in GPU memory, and is checked too. FOLDER is used as by gpu_rank.py.
 */
#include "library.h"

int cuInit(unsigned);
int cuDevicePrimaryCtxRetain(void **, int);
int cuCtxSetCurrent(void *);
int cuMemAlloc_v2(void *, size_t);
int cuMemcpy(void *, const void *, size_t);

static void count(int rank, uint64_t step)
{
	char draft[32], name[32];

	sprintf(draft, "draft.%d", rank);
	sprintf(name, "step.%d", rank);
	FILE *file = fopen(draft, "w");
	CHECK(file && fprintf(file, "%lu", step) > 0 && !fclose(file) && !rename(draft, name));
}

int main(int argc, char **argv)
{
	CHECK(argc == 3 && getenv("RANK") && !chdir(argv[1]));
	const uint64_t rank = atoi(getenv("RANK")), size = atoi(argv[2]), all_ranks = size * (size + 1) / 2;
	uint64_t *in, *out, *kept, words[WORDS], total = 0;
	struct unique_id id = { "" };
	void *context, *comm;

	/* Sockets are named by it, so it is the job's own. */
	snprintf(id.text, sizeof id.text, "nccl%s", argv[1] + (strlen(argv[1]) > 50 ? strlen(argv[1]) - 50 : 0));
	CHECK(!cuInit(0) && !cuDevicePrimaryCtxRetain(&context, rank % GPUS) && !cuCtxSetCurrent(context));
	CHECK(!cuMemAlloc_v2(&in, BYTES) && !cuMemAlloc_v2(&out, BYTES) && !cuMemAlloc_v2(&kept, 4 << 20));
	CHECK(!cuMemcpy(kept, &total, sizeof total) && !ncclCommInitRank(&comm, size, id, rank));
	/* The first word counts the ranks that have been told to stop, so that all stop at the same step. */
	for (uint64_t step = 1, stop = 0; !stop; step++, rest()) {
		words[0] = !access("stop", F_OK);
		for (int i = 1; i < WORDS; i++)
			words[i] = (rank + 1) * step * i;
		CHECK(!cuMemcpy(in, words, BYTES) && !ncclAllReduce(in, out, WORDS, 5, 0, comm, NULL));
		CHECK(!cuMemcpy(words, out, BYTES) && !cuMemcpy(&total, kept, sizeof total));
		for (int i = 1; i < WORDS; i++)
			CHECK_EQUAL(words[i], all_ranks * step * i);
		total += words[1];
		CHECK_EQUAL(total, all_ranks * step * (step + 1) / 2);
		CHECK(!cuMemcpy(kept, &total, sizeof total));
		stop = words[0];
		count(rank, step);
	}
	CHECK(!ncclCommDestroy(comm));
	printf("rank %lu has the right sums\n", rank);
	return 0;
}
