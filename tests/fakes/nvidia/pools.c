/* Pools and IPC events, as names with nothing behind them. */
#include "driver.h"

#define MOST 64

/* As in the real driver, a pool keeps a copy of the descriptor that it has exported. */
static struct { bool used; int kept; } names[MOST];

static int make(uint64_t *name)
{
	for (*name = 1; *name < MOST; ++*name)
		if (!names[*name].used)
			return names[*name].used = true, OK;
	return OUT_OF_MEMORY;
}

static int drop(uint64_t name)
{
	if (name >= MOST || !names[name].used)
		return INVALID_VALUE;
	if (names[name].kept)
		names[name].kept = close(names[name].kept);
	return names[name].used = false, OK;
}

ENTRY(cuMemPoolCreate, uint64_t *pool) { return make(pool); }

ENTRY(cuMemPoolImportFromShareableHandle, uint64_t *pool) { return make(pool); }

ENTRY(cuMemPoolImportPointer, uint64_t *pointer) { return make(pointer); }

ENTRY(cuMemPoolDestroy, uint64_t pool) { return drop(pool); }

ENTRY(cuMemFreeAsync, uint64_t pointer) { return drop(pointer); }

ENTRY(cuMemPoolExportToShareableHandle, int *descriptor, uint64_t pool)
{
	return pool < MOST ? (names[pool].kept = dup(*descriptor = memfd_create("exported", MFD_CLOEXEC))) < 0 : INVALID_VALUE;
}

ENTRY(cuIpcGetEventHandle, void *handle, struct event *event) { return handle && event ? OK : INVALID_VALUE; }

ENTRY(cuIpcOpenEventHandle, struct event **event) { return cuEventCreate(event, 0); }
