/* Multicast objects. The team and what is bound are in the object's header, which all of its processes map. */
#include "driver.h"

#define MOST_BINDINGS 256
#define FIRST_TO_REJOIN 610

struct properties { unsigned devices; size_t size; uint64_t handle_types, flags; };

struct team {
	unsigned size;
	_Atomic unsigned joined;
	_Atomic bool on_bus[256];
	struct slot {
		_Atomic enum { FREE, TAKEN, BOUND } state;
		char name[NAME_TEXT];
		size_t offset, memory_offset, size;
	} slots[MOST_BINDINGS];
};

static struct binding { struct memory *object, *memory; struct slot *slot; struct binding *next; } *bindings;

static struct team *team_of(struct header *header) { return (struct team *)(header + 1); }

static struct memory *object_by_handle(uint64_t handle)
{
	struct memory *object = memory_by_handle(handle);
	return object && object->facts.kind == MULTICAST ? object : NULL;
}

/* Others have measured this on 580, and have rebuilt teams on 610. Nothing is known of the drivers between. */
static bool is_shut_out(void) { return restored && number_setting("version") < FIRST_TO_REJOIN; }

void multicast_await(struct memory *object)
{
	const struct team *team = team_of(object->header);

	while (team->joined < team->size) {
		pthread_mutex_unlock(&mutex);
		usleep(1000);
		pthread_mutex_lock(&mutex);
	}
}

ENTRY(cuMulticastGetGranularity, size_t *granularity, const struct properties *properties, int option)
{
	CALL;
	*granularity = PAGE;
	return properties && option <= 1 ? OK : INVALID_VALUE;
}

ENTRY(cuMulticastCreate, uint64_t *handle, const struct properties *properties)
{
	struct memory *object;

	CALL;
	if (!number_setting("multicast"))
		return NOT_SUPPORTED;
	if (is_shut_out())
		return INVALID_DEVICE;
	if (!properties->devices || properties->devices > MOST_GPUS || !properties->size || properties->size % PAGE)
		return INVALID_VALUE;
	struct header facts = { .size = properties->size, .kind = MULTICAST, .handle_types = properties->handle_types };
	int result = memory_create(facts, (struct location){ 0 }, &object);
	if (result)
		return result;
	team_of(object->header)->size = properties->devices;
	object->unsavable = true;
	*handle = memory_give_handle(object);
	return OK;
}

ENTRY(cuMulticastAddDevice, uint64_t handle, int device)
{
	const int fault = fault_at("join");

	CALL_IF(fault ?: check_device(device));
	struct memory *object = object_by_handle(handle);
	if (!object)
		return INVALID_VALUE;
	if (is_shut_out())
		return INVALID_DEVICE;
	struct team *team = team_of(object->header);
	_Atomic bool *member = &team->on_bus[pci_bus(MAILBOX->devices[device].uuid)];
	if (team->joined == team->size || *member)
		return INVALID_VALUE;
	*member = true;
	team->joined++;
	return OK;
}

static int bind(struct memory *object, size_t offset, struct memory *memory, size_t memory_offset, size_t size)
{
	if (!object || !memory || !memory->handle || memory->facts.kind != ON_DEVICE || !size ||
	    (offset | memory_offset | size) % PAGE || offset + size > object->facts.size ||
	    memory_offset + size > memory->facts.size || (object->facts.handle_types && !memory->facts.handle_types))
		return INVALID_VALUE;
	multicast_await(object);
	struct team *team = team_of(object->header);
	if (!team->on_bus[pci_bus(memory->facts.gpu)])
		return INVALID_VALUE;
	EACH(other, bindings)
		if (other->object == object && other->memory->location.id == memory->location.id &&
		    other->slot->offset < offset + size && offset < other->slot->offset + other->slot->size)
			return INVALID_VALUE;
	for (struct slot *slot = team->slots; slot < team->slots + MOST_BINDINGS; slot++)
		if (__sync_bool_compare_and_swap((int *)&slot->state, FREE, TAKEN)) {
			*slot = (struct slot){ TAKEN, "", offset, memory_offset, size };
			strcpy(slot->name, memory->facts.name);
			slot->state = BOUND;
			memory->uses++;
			PUSH(bindings, .object = object, .memory = memory, .slot = slot);
			return OK;
		}
	return OUT_OF_MEMORY;
}

ENTRY(cuMulticastBindMem, uint64_t handle, size_t offset, uint64_t memory, size_t memory_offset, size_t size, uint64_t flags)
{
	CALL;
	return flags ? INVALID_VALUE : bind(object_by_handle(handle), offset, memory_by_handle(memory), memory_offset, size);
}

ENTRY(cuMulticastBindAddr, uint64_t handle, size_t offset, uintptr_t address, size_t size, uint64_t flags)
{
	CALL;
	struct mapping *mapping = mapping_at(address);
	if (flags || !mapping)
		return INVALID_VALUE;
	return bind(object_by_handle(handle), offset, mapping->memory, address - mapping->start, size);
}

static void unbind(struct binding *binding)
{
	struct memory *memory = binding->memory;

	binding->slot->state = FREE;
	REMOVE(bindings, binding);
	memory->uses--;
	memory_collect(memory);
}

ENTRY(cuMulticastUnbind, uint64_t handle, int device, size_t offset, size_t size)
{
	CALL_IF(check_device(device));
	struct memory *object = object_by_handle(handle);
	int result = INVALID_VALUE;
	EACH(binding, bindings)
		if (binding->object == object && binding->memory->location.id == device &&
		    binding->slot->offset >= offset && binding->slot->offset + binding->slot->size <= offset + size)
			unbind(binding), result = OK;
	return result;
}

void multicast_forget(struct memory *object)
{
	EACH(binding, bindings)
		if (binding->object == object)
			unbind(binding);
}

/* Stores `from` to, or adds to `sums` from, every memory that is bound there. Each device must have some. */
static void reach(const char *name, size_t offset, size_t size, const void *from, uint64_t *sums)
{
	struct header *header = ledger_hold(name);
	struct team *team = team_of(header);
	uint64_t *words = malloc(size);
	unsigned reached = 0;

	for (struct slot *slot = team->slots; slot < team->slots + MOST_BINDINGS; slot++) {
		if (slot->state != BOUND || offset < slot->offset || offset + size > slot->offset + slot->size)
			continue;
		const off_t at = HEADER + slot->memory_offset + offset - slot->offset;
		const int fd = ledger_open(slot->name);
		reached += (from ? pwrite(fd, from, size, at) : pread(fd, words, size, at)) == (ssize_t)size;
		for (size_t i = 0; sums && i < size / sizeof *sums; i++)
			sums[i] += words[i];
		close(fd);
	}
	if (reached < team->size)
		gpu_fault("a multicast offset to which a device has bound no memory", offset);
	free(words);
	ledger_drop(header);
}

void multicast_store(const char *name, size_t offset, const void *from, size_t size)
{
	reach(name, offset, size, from, NULL);
}

void multicast_sum(const char *name, size_t offset, uint64_t *sums, size_t count)
{
	reach(name, offset, count * sizeof *sums, NULL, sums);
}
