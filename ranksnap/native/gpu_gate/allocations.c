#include "allocations.h"

#include <stdlib.h>

#include "captures.h"
#include "contexts.h"
#include "pools.h"

enum { DURING_CAPTURE = 900, LAST_OF_CAPTURES = 908 };

#define UNIT 512 /* the driver's alignment */
#define UNITS (GRANULE / UNIT)
#define LARGEST_SMALL (GRANULE / 2)

struct slab {
	struct mapping *mapping;
	unsigned free_units;
	uint64_t taken[UNITS / 64];
	struct slab *next;
};

struct table allocations;

/* Taken before `books`, by all that changes allocations or their access. Queries do not wait for it. */
static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
static struct slab *slabs;
static _Atomic uint64_t devices; /* a bit for each on which the process has had a context */
static atomic_bool apart; /* one of them cannot reach another */
static atomic_uint doomed;

static int allow(const struct mapping *mapping, int device)
{
	const struct access access = { { ON_DEVICE, device }, READ_WRITE };

	return mappings_allow(mapping->span.first, mapping->span.size, &access, 1);
}

/* The device for whose context it was mapped. */
static int home_of(const struct mapping *mapping)
{
	return mapping->access[0].location.id;
}

static bool reaches(int device, int other)
{
	int can = 0;

	return !CU(cuDeviceCanAccessPeer, &can, device, other) && can;
}

static void allow_peers(const struct mapping *mapping, uint64_t peers)
{
	for (int device = 0; device < MOST_DEVICES; device++)
		if (peers >> device & 1 && device != home_of(mapping))
			apart |= !reaches(device, home_of(mapping)) || allow(mapping, device);
}

/* Through `allocations`, which cannot change during `turn`. The ones of a slab are neighbours there. */
void allocations_meet(int device)
{
	const struct mapping *last = NULL;

	if (device >= MOST_DEVICES || devices >> device & 1)
		return;
	LOCKED(&turn);
	for (int other = 0; other < MOST_DEVICES; other++)
		apart |= devices >> other & 1 && other != device && !(reaches(device, other) && reaches(other, device));
	FOR_EACH(struct allocation, allocation, &allocations)
		if (allocation->mapping != last)
			allow_peers(last = allocation->mapping, (uint64_t)1 << device);
	devices |= (uint64_t)1 << device;
}

static void remove_mapping(const struct mapping *mapping)
{
	const struct span span = mapping->span;

	CU(cuMemUnmap, span.first, span.size);
	mappings_forget(span.first, span.size);
	CU(cuMemAddressFree, span.first, span.size);
}

static int map_whole(struct block *block, struct mapping **mapping)
{
	uintptr_t address;
	void *context;
	int device;
	int status = context_current(&context, &device) ?: CU(cuMemAddressReserve, &address, block->size, 0, 0, 0);

	if (status)
		return status;
	if ((status = mapping_make(address, block->size, 0, block, mapping))) {
		CU(cuMemAddressFree, address, block->size);
		return status;
	}
	(*mapping)->disguised = true;
	(*mapping)->context = context;
	if ((status = allow(*mapping, device)))
		remove_mapping(*mapping);
	else
		allow_peers(*mapping, devices);
	return status;
}

static int map_fresh(size_t size, int device, struct mapping **mapping)
{
	const struct properties properties = block_properties(device);
	struct block *block;
	int status = block_create(&block, (size + GRANULE - 1) / GRANULE * GRANULE, &properties);

	if (!status) {
		status = map_whole(block, mapping);
		block_let_go(block);
	}
	return status;
}

static struct allocation *enter(struct mapping *mapping, size_t offset, size_t size, struct slab *slab)
{
	struct allocation *allocation = enough(malloc(sizeof(*allocation)));

	*allocation = (struct allocation){
		.span = { mapping->span.first + offset, size }, .id = books_new_id(), .mapping = mapping, .slab = slab
	};
	LOCKED(&books);
	table_add(&allocations, &allocation->span);
	return allocation;
}

static unsigned units_in(size_t size)
{
	return (size + UNIT - 1) / UNIT;
}

static void flip(struct slab *slab, unsigned first, unsigned count)
{
	for (unsigned unit = first; unit < first + count; unit++)
		slab->taken[unit / 64] ^= (uint64_t)1 << unit % 64;
}

static struct allocation *take_from(struct slab *slab, size_t size)
{
	const unsigned count = units_in(size);

	for (unsigned unit = 0, run = 0; count <= slab->free_units && unit < UNITS; unit++) {
		run = slab->taken[unit / 64] >> unit % 64 & 1 ? 0 : run + 1;
		if (run == count) {
			flip(slab, unit + 1 - count, count);
			slab->free_units -= count;
			return enter(slab->mapping, (size_t)(unit + 1 - count) * UNIT, size, slab);
		}
	}
	return NULL;
}

static int make(size_t size, void *context, int device, struct allocation **allocation)
{
	struct mapping *mapping;
	struct slab *slab;
	int status;

	LOCKED(&turn);
	for (slab = slabs; slab && size <= LARGEST_SMALL; slab = slab->next)
		if (slab->mapping->context == context && (*allocation = take_from(slab, size)))
			return 0;
	if ((status = map_fresh(size, device, &mapping)))
		return status;
	if (size > LARGEST_SMALL) {
		*allocation = enter(mapping, 0, size, NULL);
		return 0;
	}
	slab = enough(malloc(sizeof(*slab)));
	*slab = (struct slab){ .mapping = mapping, .free_units = UNITS, .next = slabs };
	*allocation = take_from(slabs = slab, size);
	return 0;
}

int allocation_place(struct block *block, size_t offset, size_t size, struct allocation **allocation)
{
	struct mapping *mapping;
	int status;

	LOCKED(&turn);
	if (!(status = map_whole(block, &mapping)))
		*allocation = enter(mapping, offset, size, NULL);
	return status;
}

struct allocation *allocation_at(uintptr_t address)
{
	struct allocation *allocation;

	LOCKED(&books);
	allocation = table_find(&allocations, address, 1);
	return allocation && allocation->span.first == address && !allocation->doomed ? allocation : NULL;
}

/* With `turn`, once the GPU has done with it. */
static void discard(struct allocation *allocation)
{
	struct slab *slab = allocation->slab, **link = &slabs;

	pthread_mutex_lock(&books);
	table_remove(&allocations, &allocation->span);
	pthread_mutex_unlock(&books);
	if (slab) {
		flip(slab, (allocation->span.first - slab->mapping->span.first) / UNIT, units_in(allocation->span.size));
		slab->free_units += units_in(allocation->span.size);
	}
	if (!slab || slab->free_units == UNITS)
		remove_mapping(allocation->mapping);
	if (slab && slab->free_units == UNITS) {
		while (*link != slab)
			link = &(*link)->next;
		*link = slab->next;
		free(slab);
	}
	doomed -= allocation->doomed;
	free(allocation);
}

void allocation_discard(uintptr_t address, uint64_t id)
{
	struct allocation *allocation;

	LOCKED(&turn);
	if ((allocation = allocation_at(address)) && allocation->id == id)
		discard(allocation);
}

static void doom(struct allocation *allocation)
{
	LOCKED(&turn);
	allocation->doomed = true;
	doomed++;
}

/* The wait is made without a lock, which the GPU's work might be waiting for. */
static int wait_and_discard(struct allocation *allocation)
{
	const int status = captures_are_open() ? DURING_CAPTURE : contexts_synchronise();

	if (status >= DURING_CAPTURE && status <= LAST_OF_CAPTURES) {
		doom(allocation);
		return 0;
	}
	LOCKED(&turn);
	discard(allocation);
	return status;
}

static struct allocation *next_doomed(void)
{
	LOCKED(&turn);
	if (doomed && !captures_are_open())
		FOR_EACH(struct allocation, allocation, &allocations)
			if (allocation->doomed) {
				allocation->doomed = false;
				doomed--;
				return allocation;
			}
	return NULL;
}

bool allocations_free_doomed(void)
{
	bool any = false;
	struct allocation *allocation;

	for (unsigned left = doomed; left-- && (allocation = next_doomed()); any = true)
		wait_and_discard(allocation);
	return any;
}

int allocation_free(struct allocation *allocation)
{
	allocations_free_doomed();
	return wait_and_discard(allocation);
}

void allocations_end(const void *context, int device)
{
	pools_end_context(context, device);
	LOCKED(&turn);
	FOR_EACH(struct allocation, allocation, &allocations) {
		const struct mapping *mapping = allocation->mapping;

		if (context ? mapping->context == context :
			      home_of(mapping) == device && !context_is_created(mapping->context))
			discard(allocation);
	}
}

/* The driver copies its own memory between any two GPUs, by way of the host if need be. */
static bool can_own(int device)
{
	if (!owning_on(device))
		return false;
	allocations_meet(device);
	if (apart)
		owning_missed("it uses GPUs that have no peer access to each other");
	return !apart;
}

static int allocate(uintptr_t *address, size_t size)
{
	typeof(&allocate) driver = DRIVER(allocate);
	struct allocation *allocation;
	void *context;
	int device, status;

	if (!address || !size || size > SIZE_MAX - GRANULE || !owning() || context_current(&context, &device) ||
	    !can_own(device))
		return driver(address, size);
	status = make(size, context, device, &allocation);
	if (status == OUT_OF_MEMORY && allocations_free_doomed())
		status = make(size, context, device, &allocation);
	if (status == OUT_OF_MEMORY && pools_give_back(device, size))
		status = make(size, context, device, &allocation);
	if (!status)
		*address = allocation->span.first;
	else if (!(status = driver(address, size))) /* which may have a reserve of its own */
		owning_missed("cuMemCreate failed where cuMemAlloc did not");
	return status;
}

static int release(uintptr_t address, uintptr_t unused)
{
	struct allocation *allocation = allocation_at(address);
	int status;

	if (!allocation)
		return (status = pools_free(address)) == NOT_FOUND ? BENEATH(release)(address, unused) : status;
	return allocation->opens ? INVALID_VALUE : allocation_free(allocation);
}

static int enable_peer(void *context, unsigned flags)
{
	const int status = DRIVER(enable_peer)(context, flags);
	int device;

	if (!status && owning() && !CU(cuCtxGetDevice, &device))
		allocations_meet(device);
	return status;
}

static int get_free(size_t *available, size_t *total)
{
	typeof(&get_free) driver = DRIVER(get_free);

	allocations_free_doomed();
	owning_outwait_stash();
	return driver(available, total);
}

const struct observer allocation_observers[] = {
	{ "cuMemAlloc_v2", allocate },
	{ "cuMemFree", release },
	{ "cuCtxEnablePeerAccess", enable_peer },
	{ "cuMemGetInfo", get_free },
	{ 0 },
};

static void in_child(void)
{
	pthread_mutex_init(&turn, NULL);
	allocations = (struct table){ 0 };
	slabs = NULL;
	devices = apart = doomed = 0;
}

__attribute__((constructor)) static void watch_forks(void)
{
	pthread_atfork(NULL, NULL, in_child);
}
