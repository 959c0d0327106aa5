/* What the driver says about an address. */
#include "driver.h"

enum { CONTEXT = 1, MEMORY_TYPE, DEVICE_POINTER, HOST_POINTER, SYNC_MEMOPS = 6, BUFFER_ID, IS_MANAGED, ORDINAL,
       LEGACY_IPC_CAPABLE, RANGE_START, RANGE_SIZE, MAPPED, HANDLE_TYPES, GPUDIRECT_CAPABLE, ACCESS, POOL,
       MAPPING_SIZE, MAPPING_START, BLOCK_ID };
enum { HOST_MEMORY = 1, DEVICE_MEMORY };

#define WIDE(value) (*(uint64_t *)data = (uint64_t)(value), OK)
#define NARROW(value) (*(int *)data = (value), OK)

static int describe(void *data, int attribute, uintptr_t address, const struct mapping *mapping)
{
	const struct memory *memory = mapping->memory;
	const struct range *range = range_at(reservations, address);
	const bool legacy = mapping->context, on_host = memory->facts.kind == ON_HOST;

	switch (attribute) {
	case CONTEXT: return WIDE(mapping->context);
	case MEMORY_TYPE: return NARROW(on_host ? HOST_MEMORY : DEVICE_MEMORY);
	case DEVICE_POINTER: return WIDE(address);
	case HOST_POINTER: return on_host ? WIDE(address) : INVALID_VALUE;
	case SYNC_MEMOPS: return NARROW(mapping->sync_memops);
	case BUFFER_ID: case BLOCK_ID: return WIDE(mapping->id);
	case IS_MANAGED: return NARROW(false);
	case ORDINAL: return NARROW(memory->location.id);
	case LEGACY_IPC_CAPABLE: return NARROW(legacy && !on_host && !memory->imported);
	case RANGE_START: return WIDE(legacy ? mapping->start : range->start);
	case RANGE_SIZE: return WIDE(legacy ? mapping->asked : range->size);
	case MAPPED: return NARROW(true);
	case HANDLE_TYPES: return WIDE(memory->facts.handle_types);
	case GPUDIRECT_CAPABLE: return NARROW(memory->facts.gpudirect);
	case ACCESS: return NARROW(current_context() ? mapping->access[current_context()->device] : 0);
	case POOL: return WIDE(0);
	case MAPPING_SIZE: return WIDE(mapping->size);
	case MAPPING_START: return WIDE(mapping->start);
	}
	return INVALID_VALUE;
}

static int get(void *data, int attribute, uintptr_t address)
{
	static struct memory host = { .facts.kind = ON_HOST };
	static struct context nobody;
	const struct mapping *mapping = mapping_at(address);
	const struct range *range = range_at(pinned, address);

	if (mapping)
		return describe(data, attribute, address, mapping);
	if (!range)
		return INVALID_VALUE;
	return describe(data, attribute, address, &(struct mapping){ .start = range->start, .size = range->size,
			.asked = range->size, .memory = &host, .context = current_context() ?: &nobody });
}

ENTRY(cuPointerGetAttribute, void *data, int attribute, uintptr_t address)
{
	CALL;
	return get(data, attribute, address);
}

/* For an address that it does not know, this one succeeds and gives zeros. */
ENTRY(cuPointerGetAttributes, unsigned count, const int *attributes, void **data, uintptr_t address)
{
	const unsigned narrow = 1 << MEMORY_TYPE | 1 << SYNC_MEMOPS | 1 << IS_MANAGED | 1 << ORDINAL |
				1 << LEGACY_IPC_CAPABLE | 1 << MAPPED | 1 << GPUDIRECT_CAPABLE | 1 << ACCESS;

	CALL;
	for (unsigned i = 0; i < count; i++) {
		if (attributes[i] < CONTEXT || attributes[i] > BLOCK_ID)
			return INVALID_VALUE;
		if (get(data[i], attributes[i], address))
			memset(data[i], 0, narrow >> attributes[i] & 1 ? sizeof(int) : sizeof(uint64_t));
	}
	return OK;
}

ENTRY(cuPointerSetAttribute, const unsigned *value, int attribute, uintptr_t address)
{
	CALL;
	struct mapping *mapping = mapping_at(address);
	if (!mapping || attribute != SYNC_MEMOPS)
		return INVALID_VALUE;
	if (!mapping->context)
		return NOT_SUPPORTED;
	mapping->sync_memops = !!*value;
	return OK;
}

ENTRY(cuMemGetAddressRange_v2, uintptr_t *start, size_t *size, uintptr_t address)
{
	CALL_IN_CONTEXT;
	struct mapping *mapping = mapping_at(address);
	if (!mapping || address - mapping->start >= mapping->asked)
		return NOT_FOUND;
	if (start)
		*start = mapping->start;
	if (size)
		*size = mapping->asked;
	return OK;
}
