/* The driver, and memory from it, as NCCL gets them. */
#include <dlfcn.h>

#include "library.h"

enum { PINNED = 1, READ_WRITE = 3, GPUDIRECT_WITH_CUMEM = 110 };

int device;
static void *context, *module;
static int (*resolve)(const char *, void **, int, uint64_t, int *);

void *entry(const char *name)
{
	void *function;

	CHECK(!resolve(name, &function, 12080, 0, NULL) && function);
	return function;
}

void driver_start(void)
{
	CHECK(resolve = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuGetProcAddress_v2"));
	CU(cuCtxGetCurrent, &context);
	CU(cuCtxGetDevice, &device);
	CU(cuModuleLoadData, &module, "copy_bytes add_words");
}

void driver_join(void) { CU(cuCtxSetCurrent, context); }

bool device_has(int attribute)
{
	int value;

	CU(cuDeviceGetAttribute, &value, attribute, device);
	return value;
}

uint64_t create(int location)
{
	const bool on_device = location == AT_DEVICE;
	const struct { int type, handle_types, location, id; void *windows; char compression, gpudirect, rest[6]; }
		properties = { PINNED, AS_DESCRIPTOR, location, on_device ? device : 0,
			       .gpudirect = on_device && device_has(GPUDIRECT_WITH_CUMEM) };
	uint64_t handle, granularity;

	CU(cuMemGetAllocationGranularity, &granularity, &properties, 0);
	CU(cuMemCreate, &handle, granularity, &properties, 0);
	return handle;
}

/* The GPU and the host are given access in a call each. */
void *map(uint64_t handle, int location)
{
	const int for_device[] = { AT_DEVICE, device, READ_WRITE }, for_host[] = { AT_HOST_NUMA, 0, READ_WRITE };
	void *address;

	CU(cuMemAddressReserve, &address, PAGE, 0, 0, 0);
	CU(cuMemMap, address, PAGE, 0, handle, 0);
	CU(cuMemSetAccess, address, PAGE, for_device, 1);
	if (location == AT_HOST_NUMA)
		CU(cuMemSetAccess, address, PAGE, for_host, 1);
	return address;
}

/* NCCL does not keep the handle for this. It asks for it, and releases it twice. */
void free_mapped(void *address)
{
	uint64_t handle, size;

	CU(cuMemRetainAllocationHandle, &handle, address);
	CU(cuMemRelease, handle);
	CU(cuMemGetAddressRange, NULL, &size, address);
	CU(cuMemUnmap, address, size);
	CU(cuMemRelease, handle);
	CU(cuMemAddressFree, address, size);
}

void launch(const char *name, void *to, const void *from, size_t amount)
{
	int (*start)(void *, int, int, int, int, int, int, int, void *, void **, void **) = entry("cuLaunchKernel");
	void *kernel;

	CU(cuModuleGetFunction, &kernel, module, name);
	CHECK(!start(kernel, 1, 1, 1, 1, 1, 1, 0, NULL, (void *[]){ &to, &from, &amount }, NULL));
}
