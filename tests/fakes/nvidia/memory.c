/* A process's references to memory, and the cuMem calls that deal in handles. */
#include "driver.h"

#define FIRST_HANDLE 0x5a0000001000
#define HANDLE_STEP 0x100

struct properties {
	int type, handle_types;
	struct location location;
	void *windows;
	unsigned char compression, gpudirect, rest[6];
};

struct memory *memories;

/* What NVML lists for the process. */
void memory_publish(void)
{
	uint64_t bytes[MOST_GPUS] = { 0 };

	EACH(memory, memories)
		if (memory->header && !memory->imported && memory->location.type == AT_DEVICE)
			bytes[memory->location.id] += memory->facts.size;
	for (int device = 0; device < MOST_GPUS; device++)
		MAILBOX->devices[device].bytes = bytes[device];
}

int memory_create(struct header facts, struct location location, struct memory **made)
{
	struct header *header;

	if (location.type == AT_DEVICE)
		strcpy(facts.gpu, MAILBOX->devices[location.id].uuid);
	int result = ledger_create(&facts, &header);
	if (!result) {
		*made = PUSH(memories, .header = header, .facts = *header, .location = location);
		memory_publish();
	}
	return result;
}

int memory_import(const char *name, struct memory **made)
{
	struct header *header = ledger_hold(name);

	if (!header)
		return INVALID_VALUE;
	struct location location = { header->kind == ON_HOST ? AT_HOST_NUMA : 0, 0 };
	if (header->kind == ON_DEVICE)
		location = (struct location){ AT_DEVICE, -1 };
	for (int device = 0; device < MAILBOX->device_count; device++)
		if (!strcmp(MAILBOX->devices[device].uuid, header->gpu))
			location.id = device;
	*made = PUSH(memories, .header = header, .facts = *header, .location = location, .imported = true, .unsavable = true);
	(*made)->facts.gpudirect = false;
	return OK;
}

/* The lowest value that is free, so that values are reused as soon as can be. */
uint64_t memory_give_handle(struct memory *memory)
{
	size_t count = 0, lowest = 0;

	EACH(other, memories)
		count++;
	bool *taken = calloc(count + 1, sizeof *taken);
	EACH(other, memories)
		if ((other->handle - FIRST_HANDLE) / HANDLE_STEP < count)
			taken[(other->handle - FIRST_HANDLE) / HANDLE_STEP] = true;
	while (taken[lowest])
		lowest++;
	free(taken);
	memory->handles = 1;
	return memory->handle = FIRST_HANDLE + lowest * HANDLE_STEP;
}

struct memory *memory_by_handle(uint64_t handle)
{
	EACH(memory, memories)
		if (memory->handle == handle && memory->handles)
			return memory;
	return NULL;
}

/* Ends the reference if nothing in the process names it any more. */
void memory_collect(struct memory *memory)
{
	if (memory->handles || memory->uses)
		return;
	if (memory->facts.kind == MULTICAST)
		multicast_forget(memory);
	ledger_drop(memory->header);
	REMOVE(memories, memory);
	memory_publish();
}

ENTRY(cuMemGetAllocationGranularity, size_t *granularity, const struct properties *properties, int option)
{
	CALL;
	*granularity = PAGE;
	return properties && option <= 1 ? OK : INVALID_VALUE;
}

ENTRY(cuMemCreate, uint64_t *handle, size_t size, const struct properties *properties, uint64_t flags)
{
	const int fault = fault_at("create");
	struct memory *memory;

	CALL_IF(fault);
	const struct location at = properties->location;
	if (!size || size % PAGE || flags || properties->type != 1 || at.type < AT_DEVICE || at.type > AT_HOST_NUMA ||
	    (at.type != AT_DEVICE && properties->gpudirect))
		return INVALID_VALUE;
	if (at.type == AT_DEVICE && check_device(at.id))
		return INVALID_DEVICE;
	int result = memory_create((struct header){ .size = size, .kind = at.type == AT_DEVICE ? ON_DEVICE : ON_HOST,
						    .handle_types = properties->handle_types,
						    .gpudirect = properties->gpudirect }, at, &memory);
	if (!result)
		*handle = memory_give_handle(memory);
	return result;
}

ENTRY(cuMemRelease, uint64_t handle)
{
	CALL;
	struct memory *memory = memory_by_handle(handle);
	if (!memory)
		return INVALID_VALUE;
	memory->handles--;
	memory_collect(memory);
	return OK;
}

ENTRY(cuMemRetainAllocationHandle, uint64_t *handle, uintptr_t address)
{
	CALL;
	struct mapping *mapping = mapping_at(address);
	if (!mapping || !mapping->memory->handle)
		return INVALID_VALUE;
	mapping->memory->handles++;
	*handle = mapping->memory->handle;
	return OK;
}

ENTRY(cuMemGetAllocationPropertiesFromHandle, struct properties *properties, uint64_t handle)
{
	CALL;
	struct memory *memory = memory_by_handle(handle);
	if (!memory || memory->facts.kind == MULTICAST)
		return INVALID_VALUE;
	*properties = (struct properties){ .type = 1, .handle_types = memory->facts.handle_types,
					   .location = memory->location, .gpudirect = memory->facts.gpudirect };
	return OK;
}

ENTRY(cuMemExportToShareableHandle, void *shareable, uint64_t handle, int type, uint64_t flags)
{
	CALL;
	struct memory *memory = memory_by_handle(handle);
	if (!memory || memory->imported || flags || !(memory->facts.handle_types & type))
		return INVALID_VALUE;
	if (type == AS_FABRIC)
		return memcpy(memset(shareable, 0, 64), memory->facts.name, NAME_TEXT), OK;
	return (*(int *)shareable = ledger_export(memory->facts.name)) < 0 ? OPERATING_SYSTEM : OK;
}

ENTRY(cuMemImportFromShareableHandle, uint64_t *handle, void *shareable, int type)
{
	const int fault = fault_at("import");
	char name[NAME_TEXT];
	struct memory *memory;

	CALL_IF(fault);
	if (type == AS_FABRIC)
		memcpy(name, shareable, NAME_TEXT);
	else if (type != AS_DESCRIPTOR || !ledger_name_of((intptr_t)shareable, name))
		return INVALID_VALUE;
	int result = memory_import(name, &memory);
	if (!result)
		*handle = memory_give_handle(memory);
	return result;
}
