#include "multicast.h"

#include <stdlib.h>

#define DEVICE_OF(binding) ((binding)->memory->properties.location.id)

void multicast_attach(struct block *block)
{
	block->multicast = enough(calloc(1, sizeof(*block->multicast)));
}

static void forget(struct binding **link)
{
	struct binding *binding = *link;

	*link = binding->next;
	block_let_go(binding->memory);
	free(binding);
}

void multicast_detach(struct block *block)
{
	while (block->multicast && block->multicast->bindings)
		forget(&block->multicast->bindings);
	free(block->multicast);
}

int multicast_unbind(struct block *block)
{
	int status = 0;

	for (struct binding *b = block->multicast->bindings; b && !status; b = b->next)
		if (b->present)
			b->present = (status = CU(cuMulticastUnbind, block->real, DEVICE_OF(b), b->offset, b->size));
	return status;
}

int multicast_found(struct block *block, unsigned devices, size_t size)
{
	const struct multicast_properties properties = {
		devices, size, block->properties.handle_types | BY_DESCRIPTOR, 0
	};
	const int status = block->present ? 0 : CU(cuMulticastCreate, &block->real, &properties);

	block->present = !status;
	return status;
}

int multicast_join(struct block *block)
{
	struct multicast *multicast = block->multicast;

	for (uint64_t left; (left = multicast->devices & ~multicast->joined); multicast->joined |= left & -left) {
		const int status = CU(cuMulticastAddDevice, block->real, __builtin_ctzll(left));

		if (status)
			return status;
	}
	return 0;
}

int multicast_bind(struct block *block)
{
	int status = 0;

	for (struct binding *b = block->multicast->bindings; b && !status; b = b->next)
		if (!b->present)
			b->present = !(status = CU(cuMulticastBindMem, block->real, b->offset, b->memory->real,
						   b->memory_offset, b->size, 0));
	return status;
}

static int create(uint64_t *handle, const struct multicast_properties *properties)
{
	struct multicast_properties exportable;
	struct block *block;
	uint64_t real;
	int status;

	if (!handle || !properties || !owning_multicast())
		return BENEATH(create)(handle, properties);
	exportable = *properties;
	exportable.handle_types |= BY_DESCRIPTOR;
	if ((status = CU(cuMulticastCreate, &real, &exportable)))
		return status;
	LOCKED(&books);
	block = block_enter(real);
	multicast_attach(block);
	block->created = true;
	block->size = properties->size;
	block->properties.handle_types = properties->handle_types;
	block->multicast->wanted = properties->devices;
	*handle = block_hand_out(block);
	return 0;
}

static uint64_t real_of(uint64_t handle)
{
	const struct block *block = block_of(handle);

	return block ? block->real : handle;
}

static struct block *multicast_of(uint64_t handle)
{
	struct block *block = block_of(handle);

	return block && block->multicast ? block : NULL;
}

static int add_device(uint64_t handle, int device)
{
	const int status = DRIVER(add_device)(real_of(handle), device);
	struct block *block = multicast_of(handle);

	LOCKED(&books);
	if (!status && block)
		block->multicast->joined = block->multicast->devices |= (uint64_t)1 << device;
	return status;
}

/* One of the two may be the driver's own, and the other then cannot be carried. */
static void note(struct block *block, size_t offset, struct block *memory, size_t memory_offset, size_t size)
{
	struct binding *binding;

	if (!block || !memory || memory->properties.location.type != ON_DEVICE) {
		if (block || memory)
			(block ?: memory)->escaped = true;
		return;
	}
	binding = enough(malloc(sizeof(*binding)));
	*binding = (struct binding){ memory, offset, memory_offset, size, true, block->multicast->bindings };
	block->multicast->bindings = binding;
	block_hold(memory);
	memory->bound = true;
}

static int bound(int status, uint64_t handle, size_t offset, uint64_t memory, size_t memory_offset, size_t size)
{
	LOCKED(&books);
	if (!status)
		note(multicast_of(handle), offset, block_of(memory), memory_offset, size);
	return status;
}

/* By block and not by address, since the job may unmap the address and keep the binding. */
static int bound_at(int status, uint64_t handle, size_t offset, uintptr_t address, size_t size)
{
	LOCKED(&books);
	for (size_t done = 0, part; !status && done < size; done += part) {
		const struct mapping *mapping = table_find(&mappings, address + done, 1);

		part = mapping && END(mapping) < address + size ? END(mapping) - address - done : size - done;
		note(multicast_of(handle), offset + done, mapping ? mapping->block : NULL,
		     mapping ? mapping->offset + address + done - mapping->span.first : 0, part);
	}
	return status;
}

static int bind_memory(uint64_t handle, size_t offset, uint64_t memory, size_t from, size_t size, uint64_t flags)
{
	return bound(DRIVER(bind_memory)(real_of(handle), offset, real_of(memory), from, size, flags), handle, offset,
		     memory, from, size);
}

static int bind_memory_v2(uint64_t handle, int device, size_t offset, uint64_t memory, size_t from, size_t size,
			  uint64_t flags)
{
	return bound(DRIVER(bind_memory_v2)(real_of(handle), device, offset, real_of(memory), from, size, flags),
		     handle, offset, memory, from, size);
}

static int bind_address(uint64_t handle, size_t offset, uintptr_t address, size_t size, uint64_t flags)
{
	return bound_at(DRIVER(bind_address)(real_of(handle), offset, address, size, flags), handle, offset, address,
			size);
}

static int bind_address_v2(uint64_t handle, int device, size_t offset, uintptr_t address, size_t size,
			   uint64_t flags)
{
	return bound_at(DRIVER(bind_address_v2)(real_of(handle), device, offset, address, size, flags), handle, offset,
			address, size);
}

static int unbind(uint64_t handle, int device, size_t offset, size_t size)
{
	const int status = DRIVER(unbind)(real_of(handle), device, offset, size);
	struct block *block = multicast_of(handle);

	if (status || !block)
		return status;
	LOCKED(&books);
	for (struct binding **link = &block->multicast->bindings; *link;)
		if (DEVICE_OF(*link) == device && (*link)->offset - offset < size)
			forget(link);
		else
			link = &(*link)->next;
	return 0;
}

const struct observer multicast_observers[] = {
	{ "cuMulticastCreate", create },
	{ "cuMulticastAddDevice", add_device },
	{ "cuMulticastBindMem", bind_memory },
	{ "cuMulticastBindMem_v2", bind_memory_v2 },
	{ "cuMulticastBindAddr", bind_address },
	{ "cuMulticastBindAddr_v2", bind_address_v2 },
	{ "cuMulticastUnbind", unbind },
	{ 0 },
};
