/* What the other calls on memory must know of stream-ordered pools. None of these may be called with `books`. */
#pragma once

#include "owning.h"
#include "table.h"

#pragma GCC visibility push(hidden)

struct pooled {
	struct span span;
	uint64_t id;
	uintptr_t pool;
};

/* Whether the address is in an allocation from a pool. */
bool pools_describe(uintptr_t address, struct pooled *found);
/* cuMemFree. NOT_FOUND if the address is not a pool's. */
int pools_free(uintptr_t address);
/*
 * For a call that has run out of memory. Trims the device's pools, and if that gives less than `size` bytes, waits
 * for the frees that are still in streams. False if nothing came of it.
 */
bool pools_give_back(int device, size_t size);
/* After a wait for the GPU, which is when pools shrink to their thresholds. Returns the wait's status. */
int pools_synchronised(int status);
/* As `allocations_end`. A pool's memory outlives the context. */
void pools_end_context(const void *context, int device);

#pragma GCC visibility pop
