/*
 * A block is one piece of memory as this process knows it, or one multicast object. The job knows it by a
 * handle of ours, since the driver's changes with every checkpoint. Functions that return int give the
 * driver's status. All may be called with or without the lock, unless they say otherwise.
 */
#pragma once

#include "owning.h"
#include "table.h"

#pragma GCC visibility push(hidden)

struct multicast;

struct block {
	struct span span; /* `first` is the job's handle, which is never used twice */
	unsigned holds; /* by handles, mappings and bindings */
	unsigned handles; /* how often the job may release it */
	size_t size; /* of an import: as much as has been seen of it */
	struct properties properties; /* as the job asked */
	struct multicast *multicast;

	bool present; /* `real` is valid */
	uint64_t real;
	int descriptor; /* or -1. An import cannot be exported, so its first descriptor is kept for good */
	void *on_host; /* its contents, in the midst of a renewal */

	bool created; /* by this process */
	bool borrowed; /* and yet `real` is an import, since a checkpoint */
	bool bound; /* to a multicast object, ever */
	bool exported, claimed; /* by the job; and one of its processes has been seen to import it */
	bool escaped; /* in a way that cannot be followed */
};

struct mapping {
	struct span span;
	struct block *block;
	size_t offset;
	uint64_t id;
	bool present;
	bool disguised; /* the job must not take it for cuMem memory */
	void *context; /* of a cuMemAlloc or an IPC handle, which ends with it */
	struct access *access;
	unsigned access_count;
};

/* Never held while waiting for the GPU or another process, since queries need it. It may be taken twice. */
extern pthread_mutex_t books;
extern struct table blocks, mappings;

/* Unique in the process, and far from the driver's own buffer ids. */
uint64_t books_new_id(void);

/* Each gives a block with one hold. The import copies the descriptor. */
struct block *block_enter(uint64_t real);
int block_create(struct block **block, size_t size, const struct properties *properties);
int block_import(struct block **block, int descriptor);

/* cuMemCreate, for memory that can be exported. */
int block_create_real(uint64_t *real, size_t size, const struct properties *properties);
/* Those of cuMemAlloc's memory. */
struct properties block_properties(int device);

/* Turns a hold into a handle for the job. */
uint64_t block_hand_out(struct block *block);
/* NULL for a handle that is not ours. */
struct block *block_of(uint64_t handle);
/* Makes sure that it has its descriptor. */
int block_export(struct block *block);
/* Gives up the real handle and the descriptor. */
int block_drop_real(struct block *block);
void block_hold(struct block *block);
void block_let_go(struct block *block);

/* cuMemMap and cuMemSetAccess, with their entries in the books. `mapping` may be NULL. */
int mapping_make(uintptr_t address, size_t size, size_t offset, struct block *block, struct mapping **mapping);
int mappings_allow(uintptr_t address, size_t size, const struct access *access, size_t count);
/* The entries alone, after a cuMemUnmap that has succeeded. */
void mappings_forget(uintptr_t address, size_t size);

#pragma GCC visibility pop
