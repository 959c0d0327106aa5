/* NVML. A device's handle is its index, plus one. */
#include "driver.h"

#include <dirent.h>

enum { UNSUPPORTED = 3, NO_SUCH_GPU = 6 };

struct usage { unsigned pid; uint64_t bytes; unsigned instances[2]; };
struct memory_info { uint64_t total, free, used; };
struct pci_info { char short_id[16]; unsigned domain, bus, device, ids[2]; char id[32]; };

int nvmlInit_v2(void) { return OK; }

int nvmlShutdown(void) { return OK; }

const char *nvmlErrorString(int error) { return error == NO_SUCH_GPU ? "Not Found" : error ? "Unknown Error" : "Success"; }

int nvmlSystemGetDriverVersion(char *text, unsigned size) { return !read_setting("version", 0, text, size); }

int nvmlDeviceGetCount_v2(unsigned *count)
{
	char uuid[UUID_TEXT];
	for (*count = 0; gpu_uuid(*count, uuid); ++*count)
		;
	return OK;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, uintptr_t *device)
{
	*device = index + 1;
	return OK;
}

int nvmlDeviceGetHandleByUUID(const char *wanted, uintptr_t *device)
{
	char uuid[UUID_TEXT];
	for (*device = 1; gpu_uuid(*device - 1, uuid); ++*device)
		if (!strcmp(uuid, wanted))
			return OK;
	return NO_SUCH_GPU;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char *id, uintptr_t *device)
{
	char uuid[UUID_TEXT];
	unsigned bus;
	for (*device = 1; sscanf(id, "%*x:%x", &bus) == 1 && gpu_uuid(*device - 1, uuid); ++*device)
		if (pci_bus(uuid) == bus)
			return OK;
	return NO_SUCH_GPU;
}

int nvmlDeviceGetIndex(uintptr_t device, unsigned *index) { return *index = device - 1, OK; }

int nvmlDeviceGetUUID(uintptr_t device, char *text, unsigned size) { return size < UUID_TEXT || !gpu_uuid(device - 1, text); }

int nvmlDeviceGetMinorNumber(uintptr_t device, int *minor)
{
	char uuid[UUID_TEXT];

	if (!number_setting("device-files"))
		return UNSUPPORTED;
	return (*minor = gpu_minor(device - 1, uuid)) < 0 ? NO_SUCH_GPU : OK;
}

int nvmlDeviceGetName(uintptr_t device, char *text, unsigned size)
{
	char uuid[UUID_TEXT];
	return !gpu_uuid(device - 1, uuid) || snprintf(text, size, gpu_is_faster(uuid) ? "Faster fake GPU" : "Fake GPU") < 0;
}

int nvmlDeviceGetPciInfo_v3(uintptr_t device, struct pci_info *info)
{
	char uuid[UUID_TEXT];

	if (!gpu_uuid(device - 1, uuid))
		return NO_SUCH_GPU;
	*info = (struct pci_info){ .bus = pci_bus(uuid) & 0xff };
	sprintf(info->short_id, "0000:%02X:00.0", info->bus);
	sprintf(info->id, "00000000:%02X:00.0", info->bus);
	return OK;
}

int nvmlDeviceGetComputeMode(uintptr_t device, int *mode) { return *mode = number_setting("compute-mode"), !device; }

int nvmlDeviceGetMemoryInfo(uintptr_t device, struct memory_info *info)
{
	char uuid[UUID_TEXT];

	if (!gpu_uuid(device - 1, uuid))
		return NO_SUCH_GPU;
	*info = (struct memory_info){ .total = number_setting("capacity"), .used = ledger_used(uuid, NULL) };
	info->free = info->used < info->total ? info->total - info->used : 0;
	return OK;
}

int nvmlDeviceGetComputeRunningProcesses_v3(uintptr_t device, unsigned *count, struct usage *usage)
{
	char uuid[UUID_TEXT];
	struct mailbox box;
	unsigned found = 0;
	DIR *proc = opendir("/proc");

	gpu_uuid(device - 1, uuid);
	for (struct dirent *entry; (entry = readdir(proc));) {
		int pid = atoi(entry->d_name);
		if (!pid || !read_mailbox(pid, &box) || strcmp(box.folder, driver_folder()))
			continue;
		for (int i = 0; i < MOST_GPUS && found < *count; i++)
			if (box.devices[i].bytes && !strcmp(box.devices[i].uuid, uuid))
				usage[found++] = (struct usage){ .pid = pid, .bytes = box.devices[i].bytes };
	}
	closedir(proc);
	*count = found;
	return OK;
}
