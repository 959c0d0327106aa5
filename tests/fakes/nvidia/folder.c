/* The node as the driver's folder describes it, and the faults that a test has asked for there. */
#include "driver.h"

#include <dlfcn.h>
#include <libgen.h>
#include <limits.h>
#include <signal.h>
#include <stdarg.h>
#include <sys/statvfs.h>

const char *driver_folder(void)
{
	static char path[PATH_MAX];
	Dl_info self;
	if (!*path && dladdr(path, &self) && realpath(self.dli_fname, path))
		dirname(path);
	return path;
}

static FILE *open_in_folder(const char *name, const char *mode)
{
	char path[PATH_MAX + 64];
	snprintf(path, sizeof path, "%s/%s", driver_folder(), name);
	return fopen(path, mode);
}

/* A setting is a file of words. */
bool read_setting(const char *name, unsigned index, char *text, unsigned size)
{
	char word[128];
	FILE *file = open_in_folder(name, "re");
	bool found = file;
	for (unsigned i = 0; found && i <= index; i++)
		found = fscanf(file, "%127s", word) == 1;
	if (file)
		fclose(file);
	return found && snprintf(text, size, "%s", word) > 0;
}

uint64_t number_setting(const char *name)
{
	char text[32];
	return read_setting(name, 0, text, sizeof text) ? strtoull(text, NULL, 10) : 0;
}

void append_line(const char *name, const char *format, ...)
{
	FILE *file = open_in_folder(name, "ae");
	va_list arguments;

	if (!file)
		return;
	va_start(arguments, format);
	vfprintf(file, format, arguments);
	va_end(arguments);
	fputc('\n', file);
	fclose(file);
}

/* Like the real driver, it numbers only the GPUs whose files this process may open. -1 after the last. */
int gpu_minor(unsigned index, char uuid[UUID_TEXT])
{
	const bool have_files = number_setting("device-files");
	struct statvfs mount;
	char path[32];

	for (int minor = 0; minor < MOST_GPUS && read_setting("gpus", minor, uuid, UUID_TEXT); minor++) {
		snprintf(path, sizeof path, "/dev/nvidia%d", minor);
		if (have_files && (access(path, R_OK | W_OK) || statvfs(path, &mount) || mount.f_flag & ST_NODEV))
			continue;
		if (!index--)
			return minor;
	}
	return -1;
}

bool gpu_uuid(unsigned index, char uuid[UUID_TEXT]) { return gpu_minor(index, uuid) >= 0; }

bool gpu_is_faster(const char *uuid)
{
	char faster[UUID_TEXT];
	return read_setting("faster", 0, faster, sizeof faster) && !strcmp(faster, uuid);
}

bool gpu_exists(const char *wanted)
{
	char uuid[UUID_TEXT];
	for (unsigned i = 0; gpu_uuid(i, uuid); i++)
		if (!strcmp(uuid, wanted))
			return true;
	return false;
}

char *format_uuid(const unsigned char bytes[16], char text[UUID_TEXT])
{
	char *at = stpcpy(text, "GPU");
	for (int i = 0; i < 16; i++)
		at += sprintf(at, i == 0 || i == 4 || i == 6 || i == 8 || i == 10 ? "-%02x" : "%02x", bytes[i]);
	return text;
}

/* The first byte of its UUID, so that another GPU is on another bus. */
unsigned pci_bus(const char *uuid)
{
	unsigned bus = 0;
	sscanf(uuid, "GPU-%2x", &bus);
	return bus;
}

bool fault_is(const char *kind, const char *point, int rank)
{
	char name[64], text[16];
	snprintf(name, sizeof name, "faults/%s.%d", point, rank);
	if (!read_setting(name, 0, text, sizeof text) || strcmp(text, kind))
		return false;
	append_line("reached", "%s.%d", point, rank);
	return true;
}

/* Hangs, kills `pid` or gives an error, if the test has asked for that. */
int injected(const char *point, int rank, int pid)
{
	struct mailbox box;

	while (fault_is("hang", point, rank))
		usleep(10000);
	if (!fault_is("kill", point, rank))
		return fault_is("fail", point, rank) ? UNKNOWN : OK;
	kill(pid, SIGKILL);
	while (read_mailbox(pid, &box))
		usleep(1000);
	return UNKNOWN;
}
