/* Reservations, mappings and access. Unlike the real thing, accessible GPU memory can be reached by the CPU too. */
#include "driver.h"

#define EMPTY (MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE)

struct access { struct location location; int flags; };

struct mapping *mappings;
struct range *reservations;

struct range *range_at(struct range *list, uintptr_t address)
{
	EACH(range, list)
		if (address - range->start < range->size)
			return range;
	return NULL;
}

struct mapping *mapping_at(uintptr_t address)
{
	EACH(mapping, mappings)
		if (address - mapping->start < mapping->size)
			return mapping;
	return NULL;
}

static bool overlaps(const struct mapping *mapping, uintptr_t start, size_t size)
{
	return mapping->start < start + size && start < mapping->start + mapping->size;
}

uintptr_t reserve(size_t size, size_t alignment, uintptr_t hint)
{
	char *start = hint ? mmap((void *)hint, size, PROT_NONE, EMPTY | MAP_FIXED_NOREPLACE, -1, 0) : MAP_FAILED;

	if (start == MAP_FAILED) {
		char *wide = mmap(NULL, size + alignment, PROT_NONE, EMPTY, -1, 0);
		if (wide == MAP_FAILED)
			return 0;
		start = wide + -(uintptr_t)wide % alignment;
		munmap(wide, start - wide);
		munmap(start + size, wide + alignment - start);
	}
	return PUSH(reservations, .start = (uintptr_t)start, .size = size)->start;
}

void unreserve(uintptr_t start)
{
	struct range *range = range_at(reservations, start);
	munmap((void *)start, range->size);
	REMOVE(reservations, range);
}

static int protection(const struct mapping *mapping)
{
	static const char nobody[sizeof mapping->access];
	return memcmp(mapping->access, nobody, sizeof nobody) ? PROT_READ | PROT_WRITE : PROT_NONE;
}

void attach(const struct mapping *mapping)
{
	if (mapping->memory->facts.kind == MULTICAST)
		return;
	int fd = ledger_open(mapping->memory->facts.name);
	if (mmap((void *)mapping->start, mapping->size, protection(mapping), MAP_SHARED | MAP_FIXED, fd, HEADER) == MAP_FAILED)
		abort();
	madvise((void *)mapping->start, mapping->size, MADV_DONTFORK);
	/* Reading ahead would make holes look like data. */
	madvise((void *)mapping->start, mapping->size, MADV_RANDOM);
	close(fd);
}

void detach(const struct mapping *mapping)
{
	if (mmap((void *)mapping->start, mapping->size, PROT_NONE, EMPTY | MAP_FIXED, -1, 0) == MAP_FAILED)
		abort();
}

/* It has no access yet, and `attach` is still to be called. */
struct mapping *map(uintptr_t start, struct memory *memory)
{
	static uint64_t made_so_far;

	memory->uses++;
	return PUSH(mappings, .start = start, .size = memory->facts.size, .asked = memory->facts.size, .memory = memory,
		    .id = ++made_so_far);
}

void unmap(struct mapping *mapping)
{
	struct memory *memory = mapping->memory;

	detach(mapping);
	REMOVE(mappings, mapping);
	memory->uses--;
	memory_collect(memory);
}

/* Whether cuMem mappings fill the range, and none reaches beyond it. */
static bool is_whole(uintptr_t start, size_t size)
{
	uintptr_t at = start;

	for (struct mapping *m; at < start + size && (m = mapping_at(at)) && m->start == at && !m->context;)
		at += m->size;
	return size && at == start + size;
}

ENTRY(cuMemAddressReserve, uintptr_t *start, size_t size, size_t alignment, uintptr_t hint, uint64_t flags)
{
	CALL;
	if (!size || size % PAGE || hint % PAGE || alignment & (alignment - 1) || flags)
		return INVALID_VALUE;
	return (*start = reserve(size, alignment > PAGE ? alignment : PAGE, hint)) ? OK : OUT_OF_MEMORY;
}

ENTRY(cuMemAddressFree, uintptr_t start, size_t size)
{
	CALL;
	struct range *range = range_at(reservations, start);
	if (!range || range->start != start || range->size != size)
		return INVALID_VALUE;
	EACH(mapping, mappings)
		if (overlaps(mapping, start, size))
			return INVALID_VALUE;
	unreserve(start);
	return OK;
}

ENTRY(cuMemMap, uintptr_t start, size_t size, size_t offset, uint64_t handle, uint64_t flags)
{
	const int fault = fault_at("map");

	CALL_IF(fault);
	struct memory *memory = memory_by_handle(handle);
	if (!memory || flags || start % PAGE || !size || size % PAGE)
		return INVALID_VALUE;
	if (offset || size != memory->facts.size)
		return NOT_SUPPORTED;
	if (memory->facts.kind == MULTICAST)
		multicast_await(memory);
	struct range *range = range_at(reservations, start);
	if (!range || start + size > range->start + range->size)
		return INVALID_VALUE;
	EACH(mapping, mappings)
		if (overlaps(mapping, start, size))
			return INVALID_VALUE;
	attach(map(start, memory));
	return OK;
}

/* It does not wait for work that uses the memory. */
ENTRY(cuMemUnmap, uintptr_t start, size_t size)
{
	CALL;
	if (!is_whole(start, size))
		return INVALID_VALUE;
	EACH(mapping, mappings)
		if (overlaps(mapping, start, size))
			unmap(mapping);
	return OK;
}

static int slot_of(struct location location)
{
	return location.type != AT_DEVICE ? HOST_SLOT : check_device(location.id) ? -1 : location.id;
}

ENTRY(cuMemSetAccess, uintptr_t start, size_t size, const struct access *list, size_t count)
{
	CALL;
	if (!is_whole(start, size) || !count)
		return INVALID_VALUE;
	for (const struct access *access = list; access < list + count; access++) {
		const int slot = slot_of(access->location);
		if (slot < 0 || !access->location.type)
			return INVALID_VALUE;
		EACH(mapping, mappings) {
			if (!overlaps(mapping, start, size))
				continue;
			if (slot == HOST_SLOT && mapping->memory->facts.kind != ON_HOST)
				return NOT_SUPPORTED;
			mapping->access[slot] = access->flags;
			if (mapping->memory->facts.kind != MULTICAST)
				mprotect((void *)mapping->start, mapping->size, protection(mapping));
		}
	}
	return OK;
}

ENTRY(cuMemGetAccess, uint64_t *flags, const struct location *location, uintptr_t address)
{
	CALL;
	struct mapping *mapping = mapping_at(address);
	if (!mapping || slot_of(*location) < 0)
		return INVALID_VALUE;
	*flags = mapping->access[slot_of(*location)];
	return OK;
}
