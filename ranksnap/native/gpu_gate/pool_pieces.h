/*
 * A pool's memory. It reserves addresses in arenas, and maps a block into them for each chunk that it needs, so
 * that free pieces join across blocks, and any chunk that is wholly free can be given back. Every address of an
 * arena is in one piece. The caller does the locking.
 *
 * The invariant: a piece that work on the GPU may still be using has that work's fence. Until the fence is passed
 * the piece is not unmapped, and it goes only to a stream that is ordered behind the fence.
 */
#pragma once

#include "blocks.h"
#include "pool_fences.h"

#pragma GCC visibility push(hidden)

#define CHUNK ((size_t)32 << 20) /* as in the driver's pools */
#define SIZE_CLASSES 64

struct usage {
	uint64_t now, most;
};

struct pool {
	uintptr_t handle; /* the driver's */
	int device;
	bool destroyed, adds_dependencies;
	uint64_t threshold, limit;
	struct usage reserved, used;
	struct access *access;
	unsigned access_count;

	struct table pieces;
	struct piece *free[SIZE_CLASSES]; /* by the highest bit of the size */
	size_t addresses;
	struct pool *next;
};

struct piece {
	struct span span;
	enum { VACANT, FREE, USED } state; /* a vacant one is whole chunks with no memory */
	struct fence *fence; /* of a used one: for the work of those who had the memory before */
	struct span arena;
	size_t asked;
	uint64_t id;
	struct piece **link, *next; /* in its size class */
};

/* From one free piece, with no call into the driver. NULL if none will do. */
struct piece *piece_take_at_once(struct pool *pool, size_t size, const struct stream *stream);
/*
 * From several, and from new memory if need be. With `borrowing`, the stream may be made to wait for others that
 * have freed the memory.
 */
int piece_take(struct pool *pool, size_t size, const struct stream *stream, bool borrowing, struct piece **piece);
/* It takes over the fence, which is NULL if the job says that its work on the piece has ended. */
void piece_free(struct pool *pool, struct piece *piece, struct fence *fence);

/* Gives back free chunks whose fences are known to be passed, but none that would leave less than `keep` bytes. */
void pieces_trim(struct pool *pool, size_t keep);
/* Changes who may reach the memory that the pool has, and will have. */
int pieces_allow(struct pool *pool, struct access access);

#pragma GCC visibility pop
