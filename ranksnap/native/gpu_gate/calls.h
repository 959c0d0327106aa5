/* The driver's functions that this library calls for itself. Declared here, so that it builds without CUDA. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "entries.h"

enum {
	INVALID_VALUE = 1,
	OUT_OF_MEMORY = 2,
	INVALID_DEVICE = 101,
	INVALID_CONTEXT = 201,
	OPERATING_SYSTEM = 304,
	INVALID_HANDLE = 400,
	NOT_FOUND = 500,
	NOT_READY = 600,
	NOT_SUPPORTED = 801,
};
enum { ON_DEVICE = 1 };
enum { BY_DESCRIPTOR = 1, BY_FABRIC = 8 };
enum { PINNED = 1, READ_WRITE = 3 };

struct location {
	int type, id;
};

struct properties {
	int type, handle_types;
	struct location location;
	void *for_windows;
	unsigned char compression, gpudirect;
	unsigned short usage;
	unsigned char reserved[4];
};

struct access {
	struct location location;
	int flags;
};

struct multicast_properties {
	unsigned devices;
	size_t size;
	uint64_t handle_types, flags;
};

struct ipc_handle {
	char bytes[64];
};

int cuDriverGetVersion(int *version);
int cuDeviceGetCount(int *count);
int cuDeviceGetAttribute(int *value, int attribute, int device);
int cuDeviceCanAccessPeer(int *can, int device, int peer);
int cuDeviceGetUuid_v2(unsigned char uuid[16], int device);
int cuDeviceTotalMem_v2(size_t *total, int device);
int cuDeviceGetDefaultMemPool(uintptr_t *pool, int device);
int cuDeviceGetMemPool(uintptr_t *pool, int device);
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active);
int cuDevicePrimaryCtxRetain(void **context, int device);
int cuDevicePrimaryCtxRelease_v2(int device);
int cuCtxDestroy_v2(void *context);
int cuCtxGetCurrent(void **context);
int cuCtxSetCurrent(void *context);
int cuCtxPushCurrent_v2(void *context);
int cuCtxPopCurrent_v2(void **context);
int cuCtxGetDevice(int *device);
int cuCtxGetFlags(unsigned *flags);
int cuCtxSetFlags(unsigned flags);
int cuCtxSynchronize(void);
int cuCtxRecordEvent(void *context, void *event);
int cuCtxFromGreenCtx(void **context, void *green);
int cuThreadExchangeStreamCaptureMode(int *mode);
int cuStreamGetCtx(void *stream, void **context);
int cuStreamGetDevice(void *stream, int *device);
int cuStreamGetId(void *stream, uint64_t *id);
int cuStreamIsCapturing(void *stream, int *captured);
int cuStreamWaitEvent(void *stream, void *event, unsigned flags);
int cuStreamAddCallback(void *stream, void (*function)(void *, int, void *), void *argument, unsigned flags);
int cuEventCreate(void **event, unsigned flags);
int cuEventRecord(void *event, void *stream);
int cuEventSynchronize(void *event);
int cuEventQuery(void *event);
int cuEventDestroy_v2(void *event);
int cuMemcpy(uintptr_t to, uintptr_t from, size_t size);
int cuMemGetInfo_v2(size_t *available, size_t *total);
int cuMemAddressReserve(uintptr_t *address, size_t size, size_t alignment, uintptr_t wish, uint64_t flags);
int cuMemAddressFree(uintptr_t address, size_t size);
int cuMemCreate(uint64_t *handle, size_t size, const struct properties *properties, uint64_t flags);
int cuMemRelease(uint64_t handle);
int cuMemMap(uintptr_t address, size_t size, size_t offset, uint64_t handle, uint64_t flags);
int cuMemUnmap(uintptr_t address, size_t size);
int cuMemSetAccess(uintptr_t address, size_t size, const struct access *access, size_t count);
int cuMemExportToShareableHandle(void *shareable, uint64_t handle, int type, uint64_t flags);
int cuMemImportFromShareableHandle(uint64_t *handle, uintptr_t shareable, int type);
int cuMemGetAllocationPropertiesFromHandle(struct properties *properties, uint64_t handle);
int cuMulticastCreate(uint64_t *handle, const struct multicast_properties *properties);
int cuMulticastAddDevice(uint64_t handle, int device);
int cuMulticastBindMem(uint64_t handle, size_t offset, uint64_t memory, size_t memory_offset, size_t size,
		       uint64_t flags);
int cuMulticastUnbind(uint64_t handle, int device, size_t offset, size_t size);

/* Past the gate and its observers, so only for a thread that is inside it, or exempt. */
#define CU(name, ...)                                          \
	({                                                     \
		static typeof(&name) _Atomic function;         \
		if (!function)                                 \
			function = entry_function(#name);      \
		function ? function(__VA_ARGS__) : NOT_FOUND;  \
	})
