/*
 * Libraries choose their path by what the driver says of an address: NCCL and UCX treat cuMem memory in ways
 * of their own, and registration caches take a new buffer id for new memory.
 */
#include "allocations.h"
#include "pools.h"

enum {
	CONTEXT = 1,
	SYNCHRONOUS = 6,
	BUFFER_ID = 7,
	TAKES_LEGACY_IPC = 10,
	RANGE_START = 11,
	RANGE_SIZE = 12,
	HANDLE_TYPES = 14,
	POOL = 17,
	BLOCK_ID = 20,
};
enum { CONTEXT_IS_SYNCHRONOUS = 0x80 };

/* A small value is stored as its low byte, over the driver's own, whose width the documents do not give. */
static void correct_by_books(void *value, int attribute, uintptr_t address)
{
	const struct allocation *allocation;
	const struct mapping *mapping;

	LOCKED(&books);
	if (!(mapping = table_find(&mappings, address, 1)))
		return;
	if (attribute == BUFFER_ID)
		*(uint64_t *)value = mapping->id;
	else if (attribute == BLOCK_ID)
		*(uint64_t *)value = mapping->block->span.first;
	else if (attribute == HANDLE_TYPES)
		*(uint8_t *)value = mapping->block->properties.handle_types & (mapping->disguised ? 0 : ~0);
	if (!(allocation = table_find(&allocations, address, 1)))
		return;
	if (attribute == CONTEXT)
		*(void **)value = mapping->context;
	else if (attribute == SYNCHRONOUS)
		*(uint8_t *)value = allocation->synchronous;
	else if (attribute == BUFFER_ID)
		*(uint64_t *)value = allocation->id;
	else if (attribute == TAKES_LEGACY_IPC)
		*(uint8_t *)value = !allocation->opens;
	else if (attribute == RANGE_START)
		*(uintptr_t *)value = allocation->span.first;
	else if (attribute == RANGE_SIZE)
		*(size_t *)value = allocation->span.size;
}

static void correct(void *value, int attribute, uintptr_t address)
{
	struct pooled found;

	correct_by_books(value, attribute, address);
	if (attribute == BUFFER_ID && pools_describe(address, &found))
		*(uint64_t *)value = found.id;
	else if (attribute == RANGE_START && pools_describe(address, &found))
		*(uintptr_t *)value = found.span.first;
	else if (attribute == RANGE_SIZE && pools_describe(address, &found))
		*(size_t *)value = found.span.size;
	else if (attribute == POOL && pools_describe(address, &found))
		*(uintptr_t *)value = found.pool;
}

static int get_attribute(void *value, int attribute, uintptr_t address)
{
	const int status = DRIVER(get_attribute)(value, attribute, address);

	if (!status)
		correct(value, attribute, address);
	return status;
}

static int get_attributes(unsigned count, const int *attributes, void **values, uintptr_t address)
{
	const int status = DRIVER(get_attributes)(count, attributes, values, address);

	for (unsigned i = 0; !status && i < count; i++)
		correct(values[i], attributes[i], address);
	return status;
}

/* The driver has this attribute only for a whole context, where the memory is cuMem's. */
static int set_attribute(const uint8_t *value, int attribute, uintptr_t address)
{
	struct allocation *allocation;
	void *context = NULL;
	unsigned flags;
	int status;

	pthread_mutex_lock(&books);
	if (value && attribute == SYNCHRONOUS && (allocation = table_find(&allocations, address, 1))) {
		allocation->synchronous = *value;
		context = allocation->mapping->context;
	}
	pthread_mutex_unlock(&books);
	if (value && attribute == SYNCHRONOUS && pools_describe(address, &(struct pooled){ 0 }))
		CU(cuCtxGetCurrent, &context);
	if (!context)
		return DRIVER(set_attribute)(value, attribute, address);
	if (!*value)
		return 0;
	if ((status = CU(cuCtxPushCurrent_v2, context)))
		return status;
	status = CU(cuCtxGetFlags, &flags) ?: CU(cuCtxSetFlags, flags | CONTEXT_IS_SYNCHRONOUS);
	CU(cuCtxPopCurrent_v2, &context);
	return status;
}

static int get_range(uintptr_t *first, size_t *size, uintptr_t address)
{
	const int status = DRIVER(get_range)(first, size, address);

	if (!status && first)
		correct(first, RANGE_START, address);
	if (!status && size)
		correct(size, RANGE_SIZE, address);
	return status;
}

const struct observer pointer_observers[] = {
	{ "cuPointerGetAttribute", get_attribute },
	{ "cuPointerGetAttributes", get_attributes },
	{ "cuPointerSetAttribute", set_attribute },
	{ "cuMemGetAddressRange_v2", get_range },
	{ 0 },
};
