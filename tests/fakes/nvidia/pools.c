/* Stream-ordered pools. They keep nothing for reuse: each allocation is one of cuMemAlloc's, freed in its turn. */
#include "driver.h"

enum { FOLLOWS_EVENTS = 1, OPPORTUNISTIC, ADDS_DEPENDENCIES, THRESHOLD, RESERVED_NOW, RESERVED_MOST, USED_NOW, USED_MOST };

struct pool_properties { int type, handle_types; struct location location; };
struct pool_access { struct location location; int flags; };

/* As in the real driver, a pool keeps a copy of the descriptor that it has exported. */
struct pool { int device, kept; uint64_t attributes[USED_MOST + 1]; char access[MOST_GPUS]; struct pool *next; };

static struct pool *pools, *defaults[MOST_GPUS], *current[MOST_GPUS];
static struct range *imported;

int cuMemAlloc_v2(uintptr_t *pointer, size_t size);

static struct pool *make(int device) { return PUSH(pools, .device = device, .attributes = { 0, true, true, true }); }

static int check_pool(const struct pool *wanted)
{
	EACH(pool, pools)
		if (pool == wanted)
			return OK;
	return INVALID_VALUE;
}

static struct pool *default_of(int device) { return defaults[device] = defaults[device] ?: make(device); }

ENTRY(cuDeviceGetDefaultMemPool, struct pool **pool, int device)
{
	CALL_IF(check_device(device));
	*pool = default_of(device);
	return OK;
}

ENTRY(cuDeviceGetMemPool, struct pool **pool, int device)
{
	CALL_IF(check_device(device));
	*pool = current[device] ?: default_of(device);
	return OK;
}

ENTRY(cuDeviceSetMemPool, int device, struct pool *pool)
{
	CALL_IF(check_pool(pool) ?: pool->device == device ? OK : INVALID_VALUE);
	current[device] = pool;
	return OK;
}

ENTRY(cuMemPoolCreate, struct pool **pool, const struct pool_properties *properties)
{
	CALL_IF(check_device(properties->location.id));
	*pool = make(properties->location.id);
	return OK;
}

ENTRY(cuMemPoolDestroy, struct pool *pool)
{
	CALL_IF(check_pool(pool) ?: pool == defaults[pool->device] ? INVALID_VALUE : OK);
	if (pool == current[pool->device])
		current[pool->device] = NULL;
	if (pool->kept)
		close(pool->kept);
	REMOVE(pools, pool);
	return OK;
}

static size_t width_of(int attribute) { return attribute < THRESHOLD ? sizeof(int) : sizeof(uint64_t); }

ENTRY(cuMemPoolGetAttribute, struct pool *pool, int attribute, void *value)
{
	CALL_IF(check_pool(pool) ?: attribute < FOLLOWS_EVENTS || attribute > USED_MOST ? INVALID_VALUE : OK);
	memcpy(value, &pool->attributes[attribute], width_of(attribute));
	return OK;
}

ENTRY(cuMemPoolSetAttribute, struct pool *pool, int attribute, const void *value)
{
	CALL_IF(check_pool(pool));
	if (attribute == RESERVED_MOST || attribute == USED_MOST)
		return *(const uint64_t *)value ? INVALID_VALUE : OK;
	if (attribute < FOLLOWS_EVENTS || attribute > THRESHOLD)
		return INVALID_VALUE;
	memcpy(&pool->attributes[attribute], value, width_of(attribute));
	return OK;
}

ENTRY(cuMemPoolSetAccess, struct pool *pool, const struct pool_access *list, size_t count)
{
	CALL_IF(check_pool(pool));
	for (const struct pool_access *access = list; access < list + count; access++) {
		if (check_device(access->location.id) || (access->location.id == pool->device && access->flags != READ_WRITE))
			return INVALID_DEVICE;
		pool->access[access->location.id] = access->flags;
	}
	return OK;
}

ENTRY(cuMemPoolTrimTo, struct pool *pool)
{
	CALL_IF(check_pool(pool));
	return OK;
}

#define AND_PER_THREAD(name, body, ...) ENTRY(name, __VA_ARGS__) body ENTRY(name##_ptsz, __VA_ARGS__) body

AND_PER_THREAD(cuMemAllocAsync, { return size ? cuMemAlloc_v2(pointer, size) : (int)(*pointer = 0); },
	       uintptr_t *pointer, size_t size)

AND_PER_THREAD(cuMemAllocFromPoolAsync, { return check_pool(pool) ?: cuMemAllocAsync(pointer, size); },
	       uintptr_t *pointer, size_t size, struct pool *pool)

static void release(void *pointer)
{
	pthread_mutex_lock(&mutex);
	unmap(mapping_at((uintptr_t)pointer));
	unreserve((uintptr_t)pointer);
	pthread_mutex_unlock(&mutex);
}

ENTRY(cuMemFreeAsync, uintptr_t pointer, void *stream)
{
	CALL_IN_CONTEXT;
	struct range *name = range_at(imported, pointer);
	struct mapping *mapping = mapping_at(pointer);
	if (name)
		REMOVE(imported, name);
	else if (mapping && mapping->start == pointer && mapping->context)
		enqueue(stream, release, (void *)pointer);
	else if (pointer)
		return INVALID_VALUE;
	return OK;
}

ENTRY(cuMemFreeAsync_ptsz, uintptr_t pointer, void *stream) { return cuMemFreeAsync(pointer, stream ?: THREADS_STREAM); }

/* What is shared is a name with nothing behind it. */
ENTRY(cuMemPoolExportToShareableHandle, int *descriptor, struct pool *pool)
{
	CALL_IF(check_pool(pool));
	return (pool->kept = dup(*descriptor = memfd_create("exported", MFD_CLOEXEC))) < 0;
}

ENTRY(cuMemPoolImportFromShareableHandle, struct pool **pool)
{
	CALL;
	*pool = make(0);
	return OK;
}

ENTRY(cuMemPoolImportPointer, uintptr_t *pointer)
{
	static uintptr_t last;

	CALL;
	*pointer = PUSH(imported, .start = ++last, .size = 1)->start;
	return OK;
}
