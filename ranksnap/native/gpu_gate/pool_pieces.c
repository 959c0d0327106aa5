#include "pool_pieces.h"

#include <stdlib.h>

#define UNIT 512
#define SMALLEST_ARENA ((size_t)1 << 30)
#define MOST_LOOKS 32
#define MOST_UNCHECKED 8

#define DOWN(value, step) ((value) / (step) * (step))
#define UP(value, step) DOWN((value) + (step) - 1, step)
#define LESSER(a, b) ((a) < (b) ? (a) : (b))

static void count(struct usage *usage, int64_t change)
{
	if ((usage->now += change) > usage->most)
		usage->most = usage->now;
}

static struct piece *piece_at(const struct pool *pool, uintptr_t address)
{
	return table_find(&pool->pieces, address, 1);
}

/* NULL at the edge of the arena, which no allocation crosses. */
static struct piece *neighbour(const struct pool *pool, const struct piece *piece, uintptr_t address)
{
	return address - piece->arena.first < piece->arena.size ? piece_at(pool, address) : NULL;
}

static struct fence *pending(const struct piece *piece)
{
	return piece->fence && !piece->fence->passed ? piece->fence : NULL;
}

static unsigned class_of(size_t size)
{
	return SIZE_CLASSES - 1 - __builtin_clzl(size);
}

/* A piece is in a size class while it is free. Its size and its state change between these two. */
static void unlist(struct piece *piece)
{
	if (piece->state == FREE && (*piece->link = piece->next))
		piece->next->link = piece->link;
}

static void list(struct pool *pool, struct piece *piece)
{
	if (piece->state != FREE)
		return;
	piece->link = &pool->free[class_of(piece->span.size)];
	if ((piece->next = *piece->link))
		piece->next->link = &piece->next;
	*piece->link = piece;
}

static void set_state(struct pool *pool, struct piece *piece, int state)
{
	unlist(piece);
	piece->state = state;
	list(pool, piece);
}

static void set_fence(struct piece *piece, struct fence *fence)
{
	fence_let_go(piece->fence);
	piece->fence = fence;
}

/* Leaves the piece its first `size` bytes, and returns the rest. NULL if there is none. */
static struct piece *split(struct pool *pool, struct piece *piece, size_t size)
{
	struct piece *rest;

	if (size >= piece->span.size)
		return NULL;
	unlist(piece);
	rest = enough(malloc(sizeof(*rest)));
	*rest = *piece;
	rest->span = (struct span){ piece->span.first + size, piece->span.size - size };
	fence_hold(rest->fence);
	piece->span.size = size;
	table_add(&pool->pieces, &rest->span);
	list(pool, piece);
	list(pool, rest);
	return rest;
}

/* Makes one piece of a range that lies within one. */
static struct piece *cut_out(struct pool *pool, uintptr_t first, size_t size)
{
	struct piece *piece = piece_at(pool, first);

	if (piece->span.first < first)
		piece = split(pool, piece, first - piece->span.first);
	split(pool, piece, size);
	return piece;
}

/* The later fence stays, so both must be in one stream, or the caller must replace it. */
static void absorb(struct pool *pool, struct piece *piece, struct piece *next)
{
	if (pending(next) && (!pending(piece) || piece->fence->order < next->fence->order))
		set_fence(piece, fence_hold(next->fence));
	fence_let_go(next->fence);
	unlist(piece);
	unlist(next);
	table_remove(&pool->pieces, &next->span);
	piece->span.size += next->span.size;
	list(pool, piece);
	free(next);
}

/* Memory that anyone may have is not joined to memory that only one stream may. */
static bool are_alike(const struct piece *a, const struct piece *b)
{
	if (!a || !b || a->state != b->state || a->state == USED)
		return false;
	return pending(a) && pending(b) ? stream_is_same(&a->fence->stream, &b->fence->stream) : pending(a) == pending(b);
}

static struct piece *join(struct pool *pool, struct piece *piece)
{
	struct piece *other;

	while (are_alike(piece, other = neighbour(pool, piece, END(piece))))
		absorb(pool, piece, other);
	for (; are_alike(other = neighbour(pool, piece, piece->span.first - 1), piece); piece = other)
		absorb(pool, other, piece);
	return piece;
}

/* Joins those whose fences have been passed since they were freed. */
static void tidy(struct pool *pool)
{
	for (size_t at = 0; at < pool->pieces.count; at++) {
		struct piece *piece = pool->pieces.items[at];

		while (at + 1 < pool->pieces.count && END(piece) - piece->arena.first < piece->arena.size &&
		       are_alike(piece, pool->pieces.items[at + 1]))
			absorb(pool, piece, pool->pieces.items[at + 1]);
		if (!pending(piece))
			set_fence(piece, NULL);
	}
}

static bool may_have(const struct piece *piece, const struct stream *stream)
{
	return !pending(piece) || stream_is_same(&piece->fence->stream, stream);
}

static struct piece *hand_out(struct pool *pool, struct piece *piece, size_t asked)
{
	set_state(pool, piece, USED);
	piece->asked = asked;
	piece->id = books_new_id();
	count(&pool->used, asked);
	return piece;
}

/* The best fit among the first few of the smallest class that has one. */
struct piece *piece_take_at_once(struct pool *pool, size_t asked, const struct stream *stream)
{
	const size_t size = UP(asked, UNIT);
	struct piece *best = NULL;

	for (unsigned class = class_of(size); class < SIZE_CLASSES && !best; class++) {
		unsigned looks = 0;

		for (struct piece *piece = pool->free[class]; piece && looks++ < MOST_LOOKS; piece = piece->next)
			if (piece->span.size >= size && may_have(piece, stream) &&
			    (!best || piece->span.size < best->span.size))
				best = piece;
	}
	if (!best)
		return NULL;
	split(pool, best, size);
	return hand_out(pool, best, asked);
}

/* How much new memory an allocation that begins with this piece needs. SIZE_MAX if it cannot begin there. */
static size_t cost_from(const struct pool *pool, size_t at, size_t size, const struct stream *stream, bool borrowing)
{
	const struct piece *first = pool->pieces.items[at], *piece;
	const uintptr_t end = first->span.first + size;
	size_t cost = 0;

	if (end - first->arena.first > first->arena.size)
		return SIZE_MAX;
	do {
		piece = pool->pieces.items[at++];
		if (piece->state == USED || !(borrowing || may_have(piece, stream)))
			return SIZE_MAX;
		if (piece->state == VACANT)
			cost += UP(LESSER(END(piece), end) - piece->span.first, CHUNK);
	} while (END(piece) < end);
	return cost;
}

/* Each is as large as all before it, so there are few. */
static int add_arena(struct pool *pool, size_t least, uintptr_t *first)
{
	size_t size = pool->addresses > SMALLEST_ARENA ? pool->addresses : SMALLEST_ARENA;
	struct piece *piece;
	int status;

	size = size > least ? size : UP(least, CHUNK);
	if ((status = CU(cuMemAddressReserve, first, size, 0, 0, 0)))
		return status;
	piece = enough(malloc(sizeof(*piece)));
	*piece = (struct piece){ .span = { *first, size }, .state = VACANT, .arena = { *first, size } };
	table_add(&pool->pieces, &piece->span);
	pool->addresses += size;
	return 0;
}

static int unmap_chunk(uintptr_t first)
{
	const int status = CU(cuMemUnmap, first, CHUNK);

	if (!status)
		mappings_forget(first, CHUNK);
	return status;
}

static int map_chunk(struct pool *pool, uintptr_t first)
{
	const struct properties properties = block_properties(pool->device);
	struct mapping *mapping;
	struct block *block;
	int status = block_create(&block, CHUNK, &properties);

	if (status)
		return status;
	status = mapping_make(first, CHUNK, 0, block, &mapping);
	block_let_go(block);
	if (status)
		return status;
	mapping->disguised = true;
	if ((status = mappings_allow(first, CHUNK, pool->access, pool->access_count))) {
		unmap_chunk(first);
		return status;
	}
	set_state(pool, cut_out(pool, first, CHUNK), FREE);
	count(&pool->reserved, CHUNK);
	return 0;
}

/* Gives the range memory. If other streams may be using it, this one waits for them, and `fence` lies behind that. */
static int prepare(struct pool *pool, uintptr_t first, size_t size, const struct stream *stream, struct fence **fence)
{
	bool borrowed = false;
	int status = 0;

	for (uintptr_t at = first; !status && at < first + size; at = END(piece_at(pool, at))) {
		const struct piece *piece = piece_at(pool, at);

		borrowed |= !may_have(piece, stream);
		if (piece->state == VACANT)
			status = map_chunk(pool, at);
		else if (!may_have(piece, stream))
			status = CU(cuStreamWaitEvent, stream->handle, piece->fence->event, 0);
	}
	return status ?: borrowed ? fence_place(stream, fence, NULL) : 0;
}

/* So that a large request which must fail does not first take all that the GPU has, from other processes too. */
static bool has_room(const struct pool *pool, size_t size, const struct stream *stream)
{
	size_t available = SIZE_MAX, total;
	void *context;

	if (pool->reserved.now + size > UP(pool->limit, CHUNK))
		return false;
	if (size > CHUNK * MOST_UNCHECKED && stream->device == pool->device && !CU(cuCtxPushCurrent_v2, stream->context)) {
		CU(cuMemGetInfo_v2, &available, &total);
		CU(cuCtxPopCurrent_v2, &context);
	}
	return size <= available || owning_make_room();
}

int piece_take(struct pool *pool, size_t asked, const struct stream *stream, bool borrowing, struct piece **taken)
{
	const size_t size = UP(asked, UNIT);
	size_t least = SIZE_MAX;
	struct fence *fence = NULL;
	struct piece *piece;
	uintptr_t first = 0;
	int status;

	tidy(pool);
	if ((*taken = piece_take_at_once(pool, asked, stream)))
		return 0;
	for (size_t at = 0; at < pool->pieces.count && least; at++) {
		const size_t cost = cost_from(pool, at, size, stream, borrowing);

		if (cost < least) {
			least = cost;
			first = ((struct piece *)pool->pieces.items[at])->span.first;
		}
	}
	SPARING_CAPTURES;
	if (!has_room(pool, first ? least : UP(size, CHUNK), stream))
		return OUT_OF_MEMORY;
	if ((status = (first ? 0 : add_arena(pool, size, &first)) ?: prepare(pool, first, size, stream, &fence)))
		return status;
	piece = piece_at(pool, first);
	while (piece->span.size < size) {
		struct piece *next = piece_at(pool, END(piece));

		split(pool, next, size - piece->span.size);
		absorb(pool, piece, next);
	}
	split(pool, piece, size);
	if (fence)
		set_fence(piece, fence);
	*taken = hand_out(pool, piece, asked);
	return 0;
}

void piece_free(struct pool *pool, struct piece *piece, struct fence *fence)
{
	if (fence)
		set_fence(piece, fence);
	count(&pool->used, -piece->asked);
	set_state(pool, piece, FREE);
	join(pool, piece);
}

static void drop_if_whole_arena(struct pool *pool, struct piece *piece)
{
	if (piece->state != VACANT || piece->span.size != piece->arena.size)
		return;
	CU(cuMemAddressFree, piece->span.first, piece->span.size);
	pool->addresses -= piece->span.size;
	table_remove(&pool->pieces, &piece->span);
	free(piece);
}

/* The last whole chunk of some piece that nothing uses, or 0. */
static uintptr_t idle_chunk(const struct pool *pool)
{
	for (unsigned class = class_of(CHUNK); class < SIZE_CLASSES; class++)
		for (const struct piece *piece = pool->free[class]; piece; piece = piece->next) {
			const uintptr_t end = piece->arena.first + DOWN(END(piece) - piece->arena.first, CHUNK);

			if (!pending(piece) && end >= piece->span.first + CHUNK)
				return end - CHUNK;
		}
	return 0;
}

void pieces_trim(struct pool *pool, size_t keep)
{
	uintptr_t first;

	SPARING_CAPTURES;
	tidy(pool);
	while (pool->reserved.now && pool->reserved.now - CHUNK >= keep && (first = idle_chunk(pool)) &&
	       !unmap_chunk(first)) {
		struct piece *piece = cut_out(pool, first, CHUNK);

		set_state(pool, piece, VACANT);
		count(&pool->reserved, -CHUNK);
		join(pool, piece);
	}
	FOR_EACH(struct piece, piece, &pool->pieces)
		drop_if_whole_arena(pool, piece);
}

int pieces_allow(struct pool *pool, struct access access)
{
	unsigned at = 0;
	int status = 0;

	while (at < pool->access_count && pool->access[at].location.id != access.location.id)
		at++;
	if (at == pool->access_count)
		pool->access = enough(realloc(pool->access, ++pool->access_count * sizeof(access)));
	pool->access[at] = access.flags ? access : pool->access[--pool->access_count];
	FOR_EACH(struct piece, piece, &pool->pieces) {
		uintptr_t chunk = piece->arena.first + UP(piece->span.first - piece->arena.first, CHUNK);

		for (; !status && piece->state != VACANT && chunk < END(piece); chunk += CHUNK)
			status = mappings_allow(chunk, CHUNK, &access, 1);
	}
	return status;
}
