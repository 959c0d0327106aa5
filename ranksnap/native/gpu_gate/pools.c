/*
 * Stream-ordered pools. The job keeps the driver's pools, which check its arguments and know which is current, but
 * they stay empty: each has a pool of ours beside it, with owned memory (pool_pieces.h).
 */
#include "pools.h"

#include <stdlib.h>

#include "allocations.h"
#include "captures.h"
#include "pool_pieces.h"

enum { ADDS_DEPENDENCIES = 3, THRESHOLD, RESERVED_NOW, RESERVED_MOST, USED_NOW, USED_MOST };
enum { NO_DEVICE = -1 };

struct pool_properties {
	int type, handle_types;
	struct location location;
	void *for_windows;
	size_t limit;
	unsigned short usage;
};

struct request {
	uintptr_t *address;
	size_t size;
	uintptr_t pool;
	struct stream stream;
};

/* Memory from cuMemAlloc that has been freed in a stream. Its context may end first, and take it along. */
struct leaving {
	uintptr_t address;
	uint64_t id;
	struct fence *fence;
	struct leaving *next;
};

/* Taken before `books`, and never held while waiting for the GPU. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct pool *pools;
static struct leaving *leavers;
/* Until the first allocation or free in a stream, other calls pay only for this. */
static atomic_bool active;

static struct pool *pool_of(uintptr_t handle)
{
	struct pool *pool = pools;

	while (pool && (pool->handle != handle || pool->destroyed))
		pool = pool->next;
	return pool;
}

static struct piece *piece_of(uintptr_t address, struct pool **pool)
{
	struct piece *piece = NULL;

	for (*pool = pools; *pool && !(piece = table_find(&(*pool)->pieces, address, 1));)
		*pool = (*pool)->next;
	return piece;
}

/* No pool is let grow beyond its GPU, so an absurd request fails before it has taken any memory. */
static void enter(uintptr_t handle, int device, size_t limit)
{
	struct pool *pool;
	size_t total;

	if (pool_of(handle) || !owning_on(device) || CU(cuDeviceTotalMem_v2, &total, device))
		return;
	pool = enough(malloc(sizeof(*pool)));
	*pool = (struct pool){ .handle = handle, .device = device, .adds_dependencies = true,
			       .limit = limit && limit < total ? limit : total, .next = pools };
	pieces_allow(pools = pool, (struct access){ { ON_DEVICE, device }, READ_WRITE });
}

static void enter_default(int device)
{
	uintptr_t handle;

	if (owning() && !CU(cuDeviceGetDefaultMemPool, &handle, device))
		enter(handle, device, 0);
}

static struct leaving *next_to_leave(void)
{
	LOCKED(&lock);
	for (struct leaving **link = &leavers, *leaving; (leaving = *link); link = &leaving->next)
		if (leaving->fence->passed) {
			*link = leaving->next;
			fence_let_go(leaving->fence);
			return leaving;
		}
	return NULL;
}

/* Without the lock, since allocations.c may wait for holders while it has its own. */
static size_t see_off(void)
{
	size_t count = 0;

	for (struct leaving *leaving; (leaving = next_to_leave()); count++) {
		allocation_discard(leaving->address, leaving->id);
		free(leaving);
	}
	return count;
}

/* Empties the device's pools as far as can be, and the others to their thresholds. Returns the device's gain. */
static size_t shrink(int device)
{
	size_t gain = 0;

	LOCKED(&lock);
	fences_poll();
	for (struct pool **link = &pools, *pool; (pool = *link);) {
		const uint64_t before = pool->reserved.now, keep = pool->device == device ? 0 : pool->threshold;

		if (pool->destroyed || (before - pool->used.now >= CHUNK && before - CHUNK >= keep))
			pieces_trim(pool, keep);
		gain += pool->device == device ? before - pool->reserved.now : 0;
		if (pool->destroyed && !pool->pieces.count) {
			*link = pool->next;
			free(pool->pieces.items);
			free(pool->access);
			free(pool);
		} else {
			link = &pool->next;
		}
	}
	return gain;
}

static void await_frees(void)
{
	LOCKED(&lock);
	fences_await(&lock);
}

bool pools_give_back(int device, size_t size)
{
	size_t gain;

	if (!active)
		return false;
	if ((gain = shrink(device)) < size) {
		await_frees();
		gain += shrink(device);
	}
	return see_off() || gain;
}

int pools_synchronised(int status)
{
	if (active && !status) {
		shrink(NO_DEVICE);
		see_off();
	}
	return status;
}

void pools_end_context(const void *context, int device)
{
	LOCKED(&lock);
	fences_end(context, device);
}

bool pools_describe(uintptr_t address, struct pooled *found)
{
	const struct piece *piece;
	struct pool *pool;

	if (!active)
		return false;
	LOCKED(&lock);
	if (!(piece = piece_of(address, &pool)) || piece->state != USED)
		return false;
	*found = (struct pooled){ { piece->span.first, piece->asked }, piece->id, pool->handle };
	return true;
}

/* NOT_FOUND if the pool is not ours. Otherwise `device` is where its memory is. */
static int take(const struct request *request, bool borrowing, int *device)
{
	const struct stream *stream = &request->stream;
	struct piece *piece;
	struct pool *pool;
	int status = 0;

	LOCKED(&lock);
	if (!pool_of(request->pool))
		enter_default(stream->device);
	if (!(pool = pool_of(request->pool)))
		return NOT_FOUND;
	*device = pool->device;
	active = true;
	if (request->size > SIZE_MAX / 2)
		return OUT_OF_MEMORY;
	if (!(piece = piece_take_at_once(pool, request->size, stream))) {
		fences_poll();
		status = piece_take(pool, request->size, stream, borrowing && pool->adds_dependencies, &piece);
	}
	if (!status)
		*request->address = piece->span.first;
	return status;
}

/* Each way costs more than the one before: to hold up this stream, to trim the pools, to wait on the host. */
static int take_by_any_means(const struct request *request)
{
	int device, status = take(request, false, &device);

	if (status == OUT_OF_MEMORY)
		status = take(request, true, &device);
	if (status == OUT_OF_MEMORY && shrink(device) + see_off())
		status = take(request, true, &device);
	if (status == OUT_OF_MEMORY) {
		pools_give_back(device, SIZE_MAX);
		if ((status = take(request, true, &device)))
			shrink(device); /* by what the attempt has mapped */
	}
	return status;
}

/* Without a pool, it is the current one. What is left to the driver gets its error for a wrong argument too. */
static int allocate_from_any(uintptr_t *address, size_t size, const uintptr_t *pool, void *stream)
{
	int (*const driver)(uintptr_t *, size_t, uintptr_t, void *) = gate_self->entry->function;
	const uintptr_t third = pool ? *pool : (uintptr_t)stream;
	struct request request = { address, size, pool ? *pool : 0, { 0 } };
	void *const meant = entry_stream(stream);
	bool captured;
	int status, device;

	if (!address || !size || !owning())
		return driver(address, size, third, stream);
	if (!(captured = stream_is_captured(meant)) && !stream_identify(meant, &request.stream) &&
	    (pool || !CU(cuDeviceGetMemPool, &request.pool, request.stream.device)) &&
	    (status = take_by_any_means(&request)) != NOT_FOUND)
		return status;
	if ((status = driver(address, size, third, stream)) == OUT_OF_MEMORY && !CU(cuCtxGetDevice, &device) &&
	    pools_give_back(device, size))
		status = driver(address, size, third, stream);
	if (!status)
		owning_missed(captured ? "it is allocated by a CUDA graph" :
					 "it comes from a pool that is exportable, or of an unusual kind");
	return status;
}

static int allocate(uintptr_t *address, size_t size, void *stream)
{
	return allocate_from_any(address, size, NULL, stream);
}

static int allocate_from(uintptr_t *address, size_t size, uintptr_t pool, void *stream)
{
	return allocate_from_any(address, size, &pool, stream);
}

/* It lets go of the lock for a while. Only a graph's own allocations can be freed in a capture. */
static int fence_for_free(void *handle, struct fence **fence)
{
	struct stream stream;

	handle = entry_stream(handle);
	return stream_is_captured(handle) ? INVALID_VALUE : stream_identify(handle, &stream) ?: fence_place(&stream, fence, &lock);
}

/* Without a stream, at once. */
static int free_piece(uintptr_t address, void *const *stream)
{
	struct fence *fence = NULL;
	struct piece *piece;
	struct pool *pool;
	int status;

	if (!active)
		return NOT_FOUND;
	LOCKED(&lock);
	if (!(piece = piece_of(address, &pool)))
		return NOT_FOUND;
	if (piece->state != USED || piece->span.first != address)
		return INVALID_VALUE;
	if (!(status = stream ? fence_for_free(*stream, &fence) : 0))
		piece_free(pool, piece, fence);
	return status;
}

int pools_free(uintptr_t address)
{
	return free_piece(address, NULL);
}

static int free_later(const struct allocation *allocation, void *stream)
{
	struct leaving *leaving;
	struct fence *fence;
	int status;

	LOCKED(&lock);
	if ((status = allocation->opens ? INVALID_VALUE : fence_for_free(stream, &fence)))
		return status;
	leaving = enough(malloc(sizeof(*leaving)));
	*leaving = (struct leaving){ allocation->span.first, allocation->id, fence, leavers };
	leavers = leaving;
	active = true;
	return 0;
}

static int free_in_stream(uintptr_t address, void *stream)
{
	const int status = free_piece(address, &stream);
	const struct allocation *allocation;

	if (status != NOT_FOUND)
		return status;
	if ((allocation = allocation_at(address)))
		return free_later(allocation, stream);
	return BENEATH(free_in_stream)(address, stream);
}

static int create(uintptr_t *handle, const struct pool_properties *properties)
{
	const int status = DRIVER(create)(handle, properties);

	LOCKED(&lock);
	if (!status && properties->type == PINNED && properties->location.type == ON_DEVICE &&
	    !properties->handle_types && !properties->usage)
		enter(*handle, properties->location.id, properties->limit);
	return status;
}

/* Under the lock, since the driver may give the handle to another thread at once. */
static int destroy(uintptr_t handle)
{
	struct pool *pool;
	int status;

	pthread_mutex_lock(&lock);
	if (!(status = BENEATH(destroy)(handle)) && (pool = pool_of(handle))) {
		pool->destroyed = true;
		pool->threshold = 0;
	}
	pthread_mutex_unlock(&lock);
	shrink(NO_DEVICE);
	return status;
}

/* These are the ways by which a job comes to know a default pool. */
static int get_for_device(uintptr_t *handle, int device)
{
	const int status = DRIVER(get_for_device)(handle, device);

	LOCKED(&lock);
	if (!status && !pool_of(*handle))
		enter_default(device);
	return status;
}

static int get_for_location(uintptr_t *handle, const struct location *location, int type)
{
	const int status = DRIVER(get_for_location)(handle, location, type);

	LOCKED(&lock);
	if (!status && location->type == ON_DEVICE && type == PINNED && !pool_of(*handle))
		enter_default(location->id);
	return status;
}

static int trim(uintptr_t handle, size_t keep)
{
	const int status = DRIVER(trim)(handle, keep);
	struct pool *pool;

	LOCKED(&lock);
	if (!status && (pool = pool_of(handle))) {
		fences_poll();
		pieces_trim(pool, keep);
	}
	return status;
}

static int set_access(uintptr_t handle, const struct access *access, size_t count)
{
	int status = DRIVER(set_access)(handle, access, count);
	struct pool *pool;

	LOCKED(&lock);
	for (size_t i = 0; !status && i < count && (pool = pool_of(handle)); i++)
		if (access[i].location.type == ON_DEVICE && access[i].location.id != pool->device)
			status = pieces_allow(pool, access[i]);
	return status;
}

static int set_attribute(uintptr_t handle, int attribute, const void *value)
{
	const int status = DRIVER(set_attribute)(handle, attribute, value);
	struct pool *pool;

	LOCKED(&lock);
	if (status || !(pool = pool_of(handle)))
		return status;
	if (attribute == ADDS_DEPENDENCIES)
		pool->adds_dependencies = *(const int *)value;
	else if (attribute == THRESHOLD)
		pool->threshold = *(const uint64_t *)value;
	else if (attribute == RESERVED_MOST)
		pool->reserved.most = pool->reserved.now;
	else if (attribute == USED_MOST)
		pool->used.most = pool->used.now;
	return 0;
}

static int get_attribute(uintptr_t handle, int attribute, uint64_t *value)
{
	const int status = DRIVER(get_attribute)(handle, attribute, value);
	const struct pool *pool;

	LOCKED(&lock);
	if (!status && attribute >= RESERVED_NOW && attribute <= USED_MOST && (pool = pool_of(handle))) {
		const uint64_t values[] = { pool->reserved.now, pool->reserved.most, pool->used.now, pool->used.most };

		*value = values[attribute - RESERVED_NOW];
	}
	return status;
}

static int synchronise(void *stream_or_context)
{
	return pools_synchronised(DRIVER(synchronise)(stream_or_context));
}

/* Its events would be left dangling. Its work need not have ended. */
static int destroy_green_context(void *green)
{
	typeof(&destroy_green_context) driver = DRIVER(destroy_green_context);
	void *context;

	if (active && !CU(cuCtxFromGreenCtx, &context, green)) {
		await_frees();
		pools_end_context(context, NO_DEVICE);
	}
	return driver(green);
}

const struct observer pool_observers[] = {
	{ "cuMemAllocAsync", allocate },
	{ "cuMemAllocFromPoolAsync", allocate_from },
	{ "cuMemFreeAsync", free_in_stream },
	{ "cuMemPoolCreate", create },
	{ "cuMemPoolDestroy", destroy },
	{ "cuDeviceGetDefaultMemPool", get_for_device },
	{ "cuDeviceGetMemPool", get_for_device },
	{ "cuMemGetDefaultMemPool", get_for_location },
	{ "cuMemGetMemPool", get_for_location },
	{ "cuMemPoolTrimTo", trim },
	{ "cuMemPoolSetAccess", set_access },
	{ "cuMemPoolSetAttribute", set_attribute },
	{ "cuMemPoolGetAttribute", get_attribute },
	{ "cuStreamSynchronize", synchronise },
	{ "cuCtxSynchronize", synchronise },
	{ "cuGreenCtxDestroy", destroy_green_context },
	{ 0 },
};

static void in_child(void)
{
	pthread_mutex_init(&lock, NULL);
	pools = NULL;
	leavers = NULL;
	active = false;
	fences_forget();
}

__attribute__((constructor)) static void watch_forks(void)
{
	pthread_atfork(NULL, NULL, in_child);
}
