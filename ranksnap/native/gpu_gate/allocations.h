/* An allocation is what the job has from one cuMemAlloc, or from one IPC handle. It lies within one mapping. */
#pragma once

#include "blocks.h"

#pragma GCC visibility push(hidden)

struct slab;

struct allocation {
	struct span span;
	uint64_t id;
	struct mapping *mapping;
	struct slab *slab; /* if it shares the mapping with other small ones */
	bool synchronous; /* the job has set CU_POINTER_ATTRIBUTE_SYNC_MEMOPS */
	bool doomed; /* freed during a stream capture, when the GPU could not be waited for */
	/* Of one that was opened: how often, and which process has it under which id. */
	unsigned opens;
	int owner;
	uint64_t owners_id;
};

extern struct table allocations; /* under `books` */

/* The one that begins at the address, or NULL. */
struct allocation *allocation_at(uintptr_t address);
/* Maps all of a block for the current context, and enters a part of it. */
int allocation_place(struct block *block, size_t offset, size_t size, struct allocation **allocation);
/* Waits for the GPU, as cuMemFree does, and frees it. */
int allocation_free(struct allocation *allocation);
/* Frees it at once, unless it has gone already. The GPU must have done with it. */
void allocation_discard(uintptr_t address, uint64_t id);
/* Frees what had to wait for a capture to end. Returns whether there was any. */
bool allocations_free_doomed(void);
/*
 * The process has a context on this device, which from now on reaches all allocations. cuMemAlloc's memory needs
 * peer access only for kernels, but cuMem memory needs it for copies too.
 */
void allocations_meet(int device);
/* Frees all that belong to a context that the job created, or else to the primary context of a device. */
void allocations_end(const void *context, int device);

#pragma GCC visibility pop
