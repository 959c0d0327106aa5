/* Handles to memory that may be shared. None has any memory behind it. As in the real driver, values are reused. */
#include "fake.h"

#include <sys/mman.h>
#include <unistd.h>

#define MOST 64
#define BASE 0x300000000000

static unsigned references[MOST];
static struct { uint64_t address, size, handle; } mappings[MOST];

static int make(uint64_t *handle)
{
	for (*handle = 1; *handle < MOST; ++*handle)
		if (!references[*handle])
			return references[*handle] = 1, OK;
	return UNKNOWN;
}

static bool exists(uint64_t handle) { return handle < MOST && references[handle]; }

static int drop(uint64_t handle) { return exists(handle) ? references[handle]--, OK : INVALID_VALUE; }

static int export(int *shareable, uint64_t handle, int type)
{
	if (exists(handle) && type == 1)
		*shareable = memfd_create("exported", MFD_CLOEXEC);
	return exists(handle) ? OK : INVALID_VALUE;
}

#define MAKES(name) int name(uint64_t *handle) { return make(handle); }
#define DROPS(name) int name(uint64_t handle) { return drop(handle); }

MAKES(cuMemCreate) MAKES(cuMemImportFromShareableHandle) MAKES(cuMulticastCreate) DROPS(cuMemRelease)
MAKES(cuMemPoolCreate) MAKES(cuMemPoolImportFromShareableHandle)
MAKES(cuMemPoolImportPointer) DROPS(cuMemFreeAsync)
MAKES(cuIpcOpenMemHandle_v2) DROPS(cuIpcCloseMemHandle)
MAKES(cuImportExternalMemory) DROPS(cuDestroyExternalMemory)

int cuMemExportToShareableHandle(int *shareable, uint64_t handle, int type) { return export(shareable, handle, type); }

/* As in the real driver, a pool keeps a copy of the descriptor that it has exported. */
static int kept[MOST];

int cuMemPoolExportToShareableHandle(int *descriptor, uint64_t pool)
{
	return export(descriptor, pool, 1) ?: (kept[pool] = dup(*descriptor)) < 0;
}

int cuMemPoolDestroy(uint64_t pool)
{
	if (exists(pool) && kept[pool])
		kept[pool] = close(kept[pool]);
	return drop(pool);
}

int cuIpcGetMemHandle(void *handle, uint64_t address) { return handle && address ? OK : INVALID_VALUE; }

int cuIpcGetEventHandle(void *handle, void *event) { return handle && event ? OK : INVALID_VALUE; }

int cuIpcOpenEventHandle(uint64_t **event) { return cuEventCreate(event); }

int cuMemFree_v2(uint64_t address) { return address < MOST ? INVALID_VALUE : OK; }

int cuMemAddressReserve(uint64_t *address, size_t size)
{
	static uint64_t reserved;

	*address = BASE + reserved;
	reserved += size;
	return OK;
}

int cuMemMap(uint64_t address, size_t size, size_t offset, uint64_t handle)
{
	for (int i = 0; i < MOST && exists(handle) && !offset; i++)
		if (!mappings[i].size) {
			mappings[i] = (typeof(*mappings)){ address, size, handle };
			return references[handle]++, OK;
		}
	return INVALID_VALUE;
}

int cuMemUnmap(uint64_t address, size_t size)
{
	for (int i = 0; i < MOST; i++)
		if (mappings[i].size && mappings[i].address - address < size) {
			mappings[i].size = 0;
			drop(mappings[i].handle);
		}
	return OK;
}

int cuMemRetainAllocationHandle(uint64_t *handle, uint64_t address)
{
	for (int i = 0; i < MOST; i++)
		if (address - mappings[i].address < mappings[i].size)
			return references[*handle = mappings[i].handle]++, OK;
	return INVALID_VALUE;
}
