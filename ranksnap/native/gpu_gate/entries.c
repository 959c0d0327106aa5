#include "entries.h"

#include <string.h>

#include "loaded.h"

struct gate_entry gate_entries[MOST_ENTRIES];
static atomic_uint entry_count;

static const struct observer *const observers[] = {
	driver_observers,
	capture_observers,
	kernel_observers,
	graph_observers,
	identity_observers,
	context_observers,
	sharing_observers,
	owning_observers,
	cumem_observers,
	multicast_observers,
	allocation_observers,
	pointer_observers,
	ipc_observers,
	ipc_event_observers,
	pool_observers,
	dmabuf_observers,
	NULL,
};

/* These give the GPU no work. A thread that polls with them may be what a kernel is waiting for. */
static const char *const guests[] = {
	"cuCtxGetCurrent", "cuCtxGetDevice", "cuCtxPopCurrent", "cuCtxPushCurrent", "cuCtxSetCurrent",
	"cuDevicePrimaryCtxGetState", "cuEventQuery", "cuPointerGetAttribute", "cuPointerGetAttributes",
	"cuStreamIsCapturing", "cuStreamQuery", "cuThreadExchangeStreamCaptureMode", NULL,
};

static bool is_variant(const char *name, const char *base)
{
	const size_t length = strlen(base);

	return !strncmp(name, base, length) && (!name[length] || name[length] == '_');
}

/* All but `function`, which is what shows the entry to other threads. */
static void describe(struct gate_entry *entry, const char *name, void *function)
{
	entry->target = function;
	/* The CUDA runtime goes through private tables on its way to any call, a query included. */
	entry->guest = !name;
	if (!name)
		return;
	entry->name = strdup(name);
	for (const char *const *guest = guests; *guest; guest++)
		entry->guest |= is_variant(name, *guest);
	for (const struct observer *const *list = observers; *list; list++)
		for (const struct observer *observer = *list; observer->name; observer++)
			if (is_variant(name, observer->name)) {
				entry->target = observer->function;
				if (*list == sharing_observers)
					entry->beneath = observer - sharing_observers + 1;
			}
}

void *entry_beneath(void)
{
	const struct gate_entry *entry = gate_self->entry;

	return entry->beneath ? sharing_observers[entry->beneath - 1].function : entry->function;
}

void *entry_stream(void *handle)
{
	return !handle && strstr(gate_self->entry->name, "_ptsz") ? (void *)THREADS_STREAM : handle;
}

void *entry_function(const char *name)
{
	void *exported = loaded_function(LIBCUDA, name);
	const size_t index = ((uintptr_t)exported - (uintptr_t)gate_thunks) / THUNK_BYTES;

	return index < MOST_ENTRIES ? gate_entries[index].function : exported;
}

/* It needs no lock: two threads that add one function at once make two entries, and either will do. */
void *entry_thunk(const char *name, void *function)
{
	unsigned index;

	if (!is_in_library(function, LIBCUDA))
		return function;
	for (index = 0; index < entry_count && index < MOST_ENTRIES; index++)
		if (__atomic_load_n(&gate_entries[index].function, __ATOMIC_ACQUIRE) == function)
			return (void *)gate_thunks[index];
	if ((index = entry_count++) >= MOST_ENTRIES) {
		gate_fault("the driver has more functions than it has room for");
		return function;
	}
	describe(&gate_entries[index], name, function);
	__atomic_store_n(&gate_entries[index].function, function, __ATOMIC_RELEASE);
	return (void *)gate_thunks[index];
}
