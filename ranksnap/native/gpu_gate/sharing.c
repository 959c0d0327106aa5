/*
 * Keeps track of GPU memory that is shared between processes and is not owned. The driver's checkpoint call
 * loses it or hangs. Memory lives for as long as anything names it: a handle, a mapping or a pointer. All
 * cuMem memory is followed from its creation, because it may be exported after it has been mapped.
 */
#include "sharing.h"

#include <fcntl.h>
#include <pthread.h>
#include <search.h>
#include <signal.h>
#include <stdlib.h>

#include "calls.h"

/* An exported descriptor looks like any other of the driver's. This marks it and its copies, to no effect. */
#define EXPORT_MARK SIGSTKFLT

enum kind { PRIVATE, EXPORTED, IMPORTED, HOST, MULTICAST, POOL, IPC, EXTERNAL, KINDS };
static const char *const words[KINDS] = { NULL, "exported", "imported", "host", "multicast", "pool", "ipc", "external" };

struct memory {
	enum kind kind;
	bool on_host;
	unsigned holds;
};

enum space { HANDLES, MAPPINGS, POINTERS, OBJECTS };

struct name {
	enum space space;
	uintptr_t first, last;
	unsigned count; /* the releases that it takes; each is one hold on the memory */
	struct memory *memory;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *names;
static unsigned alive[KINDS];

static int compare(const void *left, const void *right)
{
	const struct name *a = left, *b = right;

	return a->space != b->space ? (int)a->space - (int)b->space : (a->first > b->last) - (a->last < b->first);
}

static struct name *find(enum space space, uintptr_t first, size_t size)
{
	struct name **found = tfind(&(struct name){ .space = space, .first = first, .last = first + size - 1 }, &names, compare);

	return found ? *found : NULL;
}

static void set_kind(struct memory *memory, enum kind kind)
{
	alive[memory->kind]--;
	alive[memory->kind = kind]++;
}

static void let_go(struct memory *memory)
{
	if (!--memory->holds) {
		alive[memory->kind]--;
		free(memory);
	}
}

/* One more use of a name. A new name is for `memory`, or for new memory if that is NULL. */
static struct memory *add(enum space space, uintptr_t first, size_t size, struct memory *memory)
{
	struct name *name = find(space, first, size);

	if (!name) {
		struct memory *made = memory ? NULL : calloc(1, sizeof(*made));

		if ((name = malloc(sizeof(*name))))
			*name = (struct name){ space, first, first + size - 1, 0, memory ?: made };
		if (!name || !name->memory || !tsearch(name, &names, compare)) {
			gate_fault("it ran out of memory");
			free(name);
			free(made);
			return NULL;
		}
		alive[PRIVATE] += !memory;
	}
	name->count++;
	name->memory->holds++;
	return name->memory;
}

/* One use less. Its hold passes to the caller. */
static struct memory *take(struct name *name)
{
	struct memory *memory = name ? name->memory : NULL;

	if (name && !--name->count) {
		tdelete(name, &names, compare);
		free(name);
	}
	return memory;
}

static void acquired(enum space space, uintptr_t key, enum kind kind, bool on_host)
{
	struct memory *memory;

	LOCKED(&lock);
	if ((memory = add(space, key, 1, NULL)) && memory->kind == PRIVATE) {
		memory->on_host = on_host;
		set_kind(memory, kind);
	}
}

static void exported(enum space space, uintptr_t key, enum kind kind)
{
	struct memory *memory;
	struct name *name;

	LOCKED(&lock);
	memory = (name = find(space, key, 1)) ? name->memory : add(space, key, 1, NULL);
	if (memory && memory->kind == PRIVATE)
		set_kind(memory, memory->on_host ? HOST : kind);
}

/* Gives the memory that has one name a second. */
static void aliased(enum space from, uintptr_t key, enum space to, uintptr_t first, size_t size)
{
	struct name *name;

	LOCKED(&lock);
	add(to, first, size, (name = find(from, key, 1)) ? name->memory : NULL);
}

/* The name goes before the call, since the driver may give it to another thread before the call returns. */
static int release(enum space space, uintptr_t key, uintptr_t stream)
{
	int (*function)(uintptr_t, uintptr_t) = gate_self->entry->function;
	struct memory *memory;
	int status;

	pthread_mutex_lock(&lock);
	memory = take(find(space, key, 1));
	pthread_mutex_unlock(&lock);
	status = function(key, stream);
	if (memory) {
		LOCKED(&lock);
		if (status)
			add(space, key, 1, memory);
		let_go(memory);
	}
	return status;
}

static int release_handle(uintptr_t handle)
{
	return release(HANDLES, handle, 0);
}

static int release_pointer(uintptr_t pointer, uintptr_t stream)
{
	return release(POINTERS, pointer, stream);
}

static int release_object(uintptr_t object)
{
	return release(OBJECTS, object, 0);
}

static int create(uintptr_t *handle, size_t size, const struct properties *properties, uint64_t flags)
{
	const int status = DRIVER(create)(handle, size, properties, flags);

	if (!status)
		acquired(HANDLES, *handle, PRIVATE, properties->location.type != ON_DEVICE);
	return status;
}

static int map(uintptr_t address, size_t size, size_t offset, uintptr_t handle, uint64_t flags)
{
	const int status = DRIVER(map)(address, size, offset, handle, flags);

	if (!status)
		aliased(HANDLES, handle, MAPPINGS, address, size);
	return status;
}

/* One call may end several mappings. */
static int unmap(uintptr_t address, size_t size)
{
	const int status = DRIVER(unmap)(address, size);
	struct memory *memory;

	LOCKED(&lock);
	while (!status && size && (memory = take(find(MAPPINGS, address, size))))
		let_go(memory);
	return status;
}

static int retain(uintptr_t *handle, uintptr_t address)
{
	const int status = DRIVER(retain)(handle, address);

	if (!status)
		aliased(MAPPINGS, address, HANDLES, *handle, 1);
	return status;
}

static int export_from(enum space space, enum kind kind, void *shareable, uintptr_t key, int type, uint64_t flags)
{
	int (*function)(void *, uintptr_t, int, uint64_t) = gate_self->entry->function;
	const int status = function(shareable, key, type, flags);

	if (!status)
		exported(space, key, kind);
	if (!status && type == BY_DESCRIPTOR)
		fcntl(*(int *)shareable, F_SETSIG, EXPORT_MARK);
	return status;
}

static int export_handle(void *shareable, uintptr_t handle, int type, uint64_t flags)
{
	return export_from(HANDLES, EXPORTED, shareable, handle, type, flags);
}

static int export_pool(void *shareable, uintptr_t pool, int type, uint64_t flags)
{
	return export_from(OBJECTS, POOL, shareable, pool, type, flags);
}

static int export_pool_pointer(void *shareable, uintptr_t pointer)
{
	return export_from(POINTERS, POOL, shareable, pointer, 0, 0);
}

static int export_ipc(void *shareable, uintptr_t pointer)
{
	return export_from(POINTERS, IPC, shareable, pointer, 0, 0);
}

static int export_ipc_event(void *shareable, uintptr_t event)
{
	return export_from(OBJECTS, IPC, shareable, event, 0, 0);
}

/* Follows a call that stores a name of shared memory if it succeeds. */
static int shared(int status, enum space space, const uintptr_t *name, enum kind kind)
{
	if (!status)
		acquired(space, *name, kind, false);
	return status;
}

/* For a function that stores a name through its first argument, and has at most three more. */
#define ACQUIRES(observer, space, kind)                                             \
	static int observer(uintptr_t *name, uintptr_t b, uintptr_t c, uintptr_t d) \
	{                                                                           \
		return shared(DRIVER(observer)(name, b, c, d), space, name, kind);  \
	}

ACQUIRES(import_handle, HANDLES, IMPORTED)
ACQUIRES(create_multicast, HANDLES, MULTICAST)
ACQUIRES(import_pool, OBJECTS, POOL)
ACQUIRES(import_pool_pointer, POINTERS, POOL)
ACQUIRES(import_external, OBJECTS, EXTERNAL)

static int import_ipc(uintptr_t *pointer, struct ipc_handle handle, unsigned flags)
{
	return shared(DRIVER(import_ipc)(pointer, handle, flags), POINTERS, pointer, IPC);
}

static int import_ipc_event(uintptr_t *event, struct ipc_handle handle)
{
	return shared(DRIVER(import_ipc_event)(event, handle), OBJECTS, event, IPC);
}

const struct observer sharing_observers[] = {
	{ "cuMemCreate", create },
	{ "cuMemMap", map },
	{ "cuMemUnmap", unmap },
	{ "cuMemRetainAllocationHandle", retain },
	{ "cuMemExportToShareableHandle", export_handle },
	{ "cuMemImportFromShareableHandle", import_handle },
	{ "cuMulticastCreate", create_multicast },
	{ "cuMemRelease", release_handle },
	{ "cuMemPoolExportToShareableHandle", export_pool },
	{ "cuMemPoolImportFromShareableHandle", import_pool },
	{ "cuMemPoolExportPointer", export_pool_pointer },
	{ "cuMemPoolImportPointer", import_pool_pointer },
	{ "cuMemPoolDestroy", release_object },
	{ "cuIpcGetMemHandle", export_ipc },
	{ "cuIpcOpenMemHandle", import_ipc },
	{ "cuIpcCloseMemHandle", release_pointer },
	{ "cuIpcGetEventHandle", export_ipc_event },
	{ "cuIpcOpenEventHandle", import_ipc_event },
	{ "cuEventDestroy", release_object },
	{ "cuMemFree", release_pointer },
	{ "cuMemFreeAsync", release_pointer },
	{ "cuImportExternalMemory", import_external },
	{ "cuImportExternalSemaphore", import_external },
	{ "cuDestroyExternalMemory", release_object },
	{ "cuDestroyExternalSemaphore", release_object },
	{ 0 },
};

/* It keeps the memory alive, whatever has become of the handle. */
static bool is_exported(int fd)
{
	return fcntl(fd, F_GETSIG) == EXPORT_MARK;
}

void sharing_report(struct control_text *answer)
{
	pthread_mutex_lock(&lock);
	for (enum kind kind = PRIVATE + 1; kind < KINDS; kind++)
		if (alive[kind])
			control_printf(answer, "shares %s\n", words[kind]);
	pthread_mutex_unlock(&lock);
	if (for_each_descriptor(is_exported))
		control_printf(answer, "shares descriptor\n");
}

/* A child cannot use its parent's GPU state. */
static void in_child(void)
{
	pthread_mutex_init(&lock, NULL);
	names = NULL;
	for (enum kind kind = PRIVATE; kind < KINDS; kind++)
		alive[kind] = 0;
}

__attribute__((constructor)) static void watch_forks(void)
{
	pthread_atfork(NULL, NULL, in_child);
}
