/* The node as the driver's folder describes it, and NVML over that. */
#include "fake.h"

#include <dirent.h>
#include <dlfcn.h>
#include <libgen.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>

const char *driver_folder(void)
{
	static char path[PATH_MAX];
	Dl_info self;
	if (!*path && dladdr(path, &self) && realpath(self.dli_fname, path))
		dirname(path);
	return path;
}

FILE *open_in_folder(const char *name, const char *mode)
{
	char path[PATH_MAX + 64];
	snprintf(path, sizeof path, "%s/%s", driver_folder(), name);
	return fopen(path, mode);
}

static bool read_line(const char *name, unsigned index, char *text, unsigned size)
{
	char line[128];
	FILE *file = open_in_folder(name, "r");
	bool found = true;
	for (unsigned i = 0; found && i <= index; i++)
		found = fscanf(file, "%127s", line) == 1;
	fclose(file);
	return found && snprintf(text, size, "%s", line) > 0;
}

bool gpu_uuid(unsigned index, char uuid[UUID_TEXT]) { return read_line("gpus", index, uuid, UUID_TEXT); }

bool read_mailbox(int pid, struct mailbox *copy)
{
	struct iovec here = { copy, sizeof *copy }, there = { MAILBOX, sizeof *copy };
	return process_vm_readv(pid, &here, 1, &there, 1, 0) == sizeof *copy && copy->magic == MAGIC;
}

struct usage { unsigned pid; uint64_t bytes; unsigned instances[2]; };

int nvmlInit_v2(void) { return OK; }

const char *nvmlErrorString(int error) { return error ? "Unknown Error" : "Success"; }

int nvmlSystemGetDriverVersion(char *text, unsigned size) { return !read_line("version", 0, text, size); }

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

int nvmlDeviceGetUUID(uintptr_t device, char *text, unsigned size)
{
	return !read_line("gpus", device - 1, text, size);
}

int nvmlDeviceGetName(uintptr_t device, char *text, unsigned size)
{
	return !device || snprintf(text, size, "Fake GPU") < 0;
}

int nvmlDeviceGetComputeRunningProcesses_v3(uintptr_t device, unsigned *count, struct usage *usage)
{
	char uuid[UUID_TEXT];
	struct mailbox box;
	unsigned found = 0;
	DIR *proc = opendir("/proc");

	gpu_uuid(device - 1, uuid);
	for (struct dirent *entry; found < *count && (entry = readdir(proc));) {
		int pid = atoi(entry->d_name);
		if (pid && read_mailbox(pid, &box) && box.device_bytes && !strcmp(box.gpu, uuid) &&
		    !strcmp(box.folder, driver_folder()))
			usage[found++] = (struct usage){ .pid = pid, .bytes = box.device_bytes };
	}
	closedir(proc);
	*count = found;
	return OK;
}
