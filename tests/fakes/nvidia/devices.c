/* What a process can ask about its devices. They keep their ordinals when a restore puts other GPUs behind them. */
#include "driver.h"

enum { VIRTUAL_MEMORY = 102, DESCRIPTORS = 103, GPUDIRECT_WITH_CUMEM = 110, GPUDIRECT = 116, FABRIC = 128,
       HAS_MULTICAST = 132, HOST_CUMEM = 141, COMPUTE_MODE = 20, PCI_BUS = 33, PCI_DEVICE = 34, PCI_DOMAIN = 50,
       POOLS = 115, DMA_BUF = 124, HOST_NUMA_ID = 134 };

ENTRY(cuDriverGetVersion, int *version)
{
	const uint64_t driver = number_setting("version");

	*version = driver >= 610 ? 13030 : driver >= 580 ? 13000 : driver >= 570 ? 12080 : 12040;
	return OK;
}

ENTRY(cuDeviceGetCount, int *count)
{
	CALL;
	*count = MAILBOX->device_count;
	return OK;
}

ENTRY(cuDeviceGet, int *device, int ordinal)
{
	CALL_IF(check_device(ordinal));
	*device = ordinal;
	return OK;
}

ENTRY(cuDeviceGetUuid_v2, unsigned char bytes[16], int device)
{
	CALL_IF(check_device(device));
	const char *text = MAILBOX->devices[device].uuid + strlen("GPU");
	for (int i = 0; i < 16; i++, text += 2)
		sscanf(text += *text == '-', "%2hhx", &bytes[i]);
	return OK;
}

ENTRY(cuDeviceGetPCIBusId, char *text, int size, int device)
{
	CALL_IF(check_device(device));
	snprintf(text, size, "0000:%02X:00.0", pci_bus(MAILBOX->devices[device].uuid));
	return OK;
}

ENTRY(cuDeviceGetByPCIBusId, int *device, const char *text)
{
	unsigned bus;

	CALL;
	if (sscanf(text, "%*x:%x", &bus) != 1)
		return INVALID_VALUE;
	for (*device = 0; *device < MAILBOX->device_count; ++*device)
		if (pci_bus(MAILBOX->devices[*device].uuid) == bus)
			return OK;
	return INVALID_DEVICE;
}

ENTRY(cuDeviceGetAttribute, int *value, int attribute, int device)
{
	CALL_IF(check_device(device));
	switch (attribute) {
	case VIRTUAL_MEMORY: case DESCRIPTORS: case GPUDIRECT_WITH_CUMEM: case GPUDIRECT: case FABRIC: case HOST_CUMEM:
	case POOLS: case DMA_BUF:
		return *value = 1, OK;
	case PCI_DEVICE: case PCI_DOMAIN: case HOST_NUMA_ID:
		return *value = 0, OK;
	case HAS_MULTICAST: return *value = number_setting("multicast"), OK;
	case COMPUTE_MODE: return *value = number_setting("compute-mode"), OK;
	case PCI_BUS: return *value = pci_bus(MAILBOX->devices[device].uuid), OK;
	}
	return INVALID_VALUE;
}

ENTRY(cuDeviceCanAccessPeer, int *can, int device, int peer)
{
	CALL_IF(check_device(device) ?: check_device(peer));
	*can = device != peer;
	return OK;
}

ENTRY(cuDeviceTotalMem_v2, size_t *total, int device)
{
	CALL_IF(check_device(device));
	*total = number_setting("capacity");
	return OK;
}

ENTRY(cuMemGetInfo_v2, size_t *available, size_t *total)
{
	CALL_IN_CONTEXT;
	const uint64_t used = ledger_used(MAILBOX->devices[current_context()->device].uuid, NULL);
	*total = number_setting("capacity");
	*available = used < *total ? *total - used : 0;
	return OK;
}
