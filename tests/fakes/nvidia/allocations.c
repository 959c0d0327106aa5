/* Memory that belongs to a context: cuMemAlloc's, what legacy IPC opens, and pinned host memory. */
#include "driver.h"

#define PITCH 512

struct ipc_handle { char name[NAME_TEXT]; uint64_t asked; int pid; char rest[36]; };

struct range *pinned;

static uintptr_t place(struct memory *memory, size_t asked)
{
	struct mapping *mapping = map(reserve(memory->facts.size, PAGE, 0), memory);

	mapping->context = current_context();
	mapping->asked = asked;
	mapping->access[mapping->context->device] = READ_WRITE;
	attach(mapping);
	return mapping->start;
}

static void release(struct mapping *mapping)
{
	const uintptr_t start = mapping->start;

	unmap(mapping);
	unreserve(start);
}

void free_allocations(struct context *context)
{
	EACH(mapping, mappings)
		if (mapping->context == context)
			release(mapping);
}

ENTRY(cuMemAlloc_v2, uintptr_t *pointer, size_t size)
{
	struct memory *memory;

	CALL_IN_CONTEXT;
	if (!size)
		return INVALID_VALUE;
	if (size > SIZE_MAX - PAGE)
		return OUT_OF_MEMORY;
	struct header facts = { .size = (size + PAGE - 1) / PAGE * PAGE, .kind = ON_DEVICE, .gpudirect = true };
	int result = memory_create(facts, (struct location){ AT_DEVICE, current_context()->device }, &memory);
	if (!result)
		*pointer = place(memory, size);
	return result;
}

ENTRY(cuMemAllocPitch_v2, uintptr_t *pointer, size_t *pitch, size_t width, size_t height, unsigned element)
{
	*pitch = (width + PITCH - 1) / PITCH * PITCH;
	return element == 4 || element == 8 || element == 16 ? cuMemAlloc_v2(pointer, *pitch * height) : INVALID_VALUE;
}

static struct mapping *allocation_at(uintptr_t pointer, bool imported)
{
	struct mapping *mapping = mapping_at(pointer);
	return mapping && mapping->context && mapping->memory->imported == imported ? mapping : NULL;
}

static int free_when_idle(uintptr_t pointer, bool imported)
{
	struct mapping *mapping = allocation_at(pointer, imported);

	if (!mapping || mapping->start != pointer)
		return INVALID_VALUE;
	await_context(mapping->context);
	if (!mapping->opened--)
		release(mapping);
	return OK;
}

ENTRY(cuMemFree_v2, uintptr_t pointer)
{
	CALL;
	return pointer ? free_when_idle(pointer, false) : OK;
}

ENTRY(cuIpcGetMemHandle, struct ipc_handle *handle, uintptr_t pointer)
{
	CALL_IN_CONTEXT;
	struct mapping *mapping = allocation_at(pointer, false);
	if (!mapping)
		return INVALID_VALUE;
	*handle = (struct ipc_handle){ .asked = mapping->asked, .pid = getpid() };
	strcpy(handle->name, mapping->memory->facts.name);
	mapping->memory->unsavable = true;
	return OK;
}

ENTRY(cuIpcOpenMemHandle_v2, uintptr_t *pointer, struct ipc_handle handle, unsigned flags)
{
	struct memory *memory;

	CALL_IN_CONTEXT;
	if (flags > 1)
		return INVALID_VALUE;
	if (handle.pid == getpid())
		return INVALID_CONTEXT;
	EACH(mapping, mappings)
		if (mapping->context == current_context() && !strncmp(mapping->memory->facts.name, handle.name, NAME_TEXT))
			return mapping->opened++, *pointer = mapping->start, OK;
	int result = memory_import(handle.name, &memory);
	if (!result)
		*pointer = place(memory, handle.asked);
	return result;
}

ENTRY(cuIpcCloseMemHandle, uintptr_t pointer)
{
	CALL_IN_CONTEXT;
	return free_when_idle(pointer, true);
}

ENTRY(cuMemHostRegister_v2, void *pointer, size_t size, unsigned flags)
{
	const int fault = fault_at("register");
	const uintptr_t start = (uintptr_t)pointer;

	CALL_IF(fault ?: check_context(current_context()));
	if (!start || !size || flags > 15)
		return INVALID_VALUE;
	EACH(range, pinned)
		if (range->start < start + size && start < range->start + range->size)
			return ALREADY_REGISTERED;
	PUSH(pinned, .start = start, .size = size);
	return OK;
}

static int unpin(void *pointer, bool and_free)
{
	CALL_IN_CONTEXT;
	await_context(current_context());
	struct range *range = range_at(pinned, (uintptr_t)pointer);
	if (!range || range->start != (uintptr_t)pointer)
		return range ? INVALID_VALUE : NOT_REGISTERED;
	if (and_free)
		munmap(pointer, range->size);
	REMOVE(pinned, range);
	return OK;
}

ENTRY(cuMemHostUnregister, void *pointer) { return unpin(pointer, false); }

ENTRY(cuMemFreeHost, void *pointer) { return unpin(pointer, true); }

ENTRY(cuMemHostAlloc, void **pointer, size_t size, unsigned flags)
{
	CALL_IN_CONTEXT;
	if (flags > 7)
		return INVALID_VALUE;
	if ((*pointer = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) == MAP_FAILED)
		return OUT_OF_MEMORY;
	PUSH(pinned, .start = (uintptr_t)*pointer, .size = size);
	return OK;
}
