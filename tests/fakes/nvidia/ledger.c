/*
 * Memory is a sparse file in the driver's folder: a header, and then the bytes. Every open file description of it
 * has a read lock, which the kernel drops with the last descriptor or mapping.
 *
 * As in the real driver, an export is a descriptor of a device, which has no contents. It names its memory by the
 * one byte of that device that it has locked. Memory with neither kind of lock is free.
 */
#include "driver.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <sys/random.h>
#include <sys/stat.h>

/* tests/fakes/gpu.py reads these names too. With the kind, the bus and the size in them, a sum needs no reads. */
#define NAME_FORMAT "%c%02x%05lx%07x"
#define NAME_FIELDS "%c%2x%5lx"

static char *path_of(const char *name, char path[PATH_MAX])
{
	snprintf(path, PATH_MAX, "%s/memory/%.*s", driver_folder(), NAME_TEXT, name);
	return path;
}

static int locked(int fd)
{
	if (fd >= 0 && fcntl(fd, F_OFD_SETLK, &(struct flock){ .l_type = F_RDLCK }))
		abort();
	return fd;
}

static int open_exports(void)
{
	char path[PATH_MAX];
	return open(path_of("../exports", path), O_RDONLY | O_CLOEXEC);
}

static struct flock byte_of(const char *name, int type)
{
	return (struct flock){ .l_type = type, .l_start = (uint64_t)*name << 56 | strtoull(name + 1, NULL, 16), .l_len = 1 };
}

int ledger_export(const char *name)
{
	const struct flock lock = byte_of(name, F_RDLCK);
	const int fd = open_exports();

	return fcntl(fd, F_OFD_SETLK, &lock) ? -1 : fd;
}

bool ledger_name_of(int exported, char name[NAME_TEXT])
{
	char line[256];
	uint64_t byte = 0;

	sprintf(line, "/proc/self/fdinfo/%d", exported);
	FILE *facts = fopen(line, "re");
	while (facts && fgets(line, sizeof line, facts) && sscanf(line, "lock: %*s OFDLCK %*s %*s %*s %*s %lu", &byte) != 1)
		;
	if (facts)
		fclose(facts);
	sprintf(name, "%c%014lx", (char)(byte >> 56), byte << 8 >> 8);
	return byte;
}

/* Closes the descriptor. */
static bool has_lock(int fd, struct flock lock)
{
	const bool found = fd < 0 ? errno != ENOENT : fcntl(fd, F_OFD_GETLK, &lock) || lock.l_type != F_UNLCK;

	close(fd);
	return found;
}

static bool is_held(const char *path) { return has_lock(open(path, O_RDONLY | O_CLOEXEC), (struct flock){ .l_type = F_WRLCK }); }

/* Removes the file if it is free. It is looked at twice, since the last export may be imported and closed meanwhile. */
static bool is_alive(const char *name)
{
	char path[PATH_MAX];

	if (is_held(path_of(name, path)) || has_lock(open_exports(), byte_of(name, F_WRLCK)) || is_held(path))
		return true;
	unlink(path);
	return false;
}

static uint64_t sum(const char *gpu, bool exactly, unsigned *contexts)
{
	char path[PATH_MAX], kind;
	DIR *folder = opendir(path_of("", path));
	uint64_t total = 0, pages;
	unsigned bus;

	for (struct dirent *entry; folder && (entry = readdir(folder));)
		if (sscanf(entry->d_name, NAME_FIELDS, &kind, &bus, &pages) == 3 && bus == pci_bus(gpu) &&
		    (kind == ON_DEVICE || kind == OF_CONTEXT) && (!exactly || is_alive(entry->d_name))) {
			total += pages * PAGE;
			if (contexts)
				*contexts += kind == OF_CONTEXT;
		}
	if (folder)
		closedir(folder);
	return total;
}

uint64_t ledger_used(const char *gpu, unsigned *contexts) { return sum(gpu, true, contexts); }

int ledger_open(const char *name)
{
	char path[PATH_MAX];
	return is_alive(name) ? locked(open(path_of(name, path), O_RDWR | O_CLOEXEC)) : -1;
}

static struct header *hold(int fd)
{
	struct header *header = mmap(NULL, HEADER, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);

	close(fd);
	if (header == MAP_FAILED)
		return NULL;
	madvise(header, HEADER, MADV_DONTFORK);
	return header;
}

struct header *ledger_hold(const char *name) { return hold(ledger_open(name)); }

void ledger_drop(struct header *header)
{
	char name[NAME_TEXT];

	strcpy(name, header->name);
	munmap(header, HEADER);
	is_alive(name);
}

static bool soil(int fd, size_t size)
{
	static char dirt[HEADER];
	bool written = true;

	memset(dirt, 0xa5, sizeof dirt);
	for (size_t at = 0; written && at < size; at += sizeof dirt)
		written = pwrite(fd, dirt, sizeof dirt, HEADER + at) == sizeof dirt;
	return written;
}

int ledger_create(const struct header *wanted, struct header **made)
{
	const bool on_gpu = wanted->kind == ON_DEVICE || wanted->kind == OF_CONTEXT;
	const uint64_t capacity = number_setting("capacity");
	struct header header = *wanted;
	char draft[PATH_MAX], path[PATH_MAX], name[64];
	unsigned random;

	if (header.size / PAGE >= 1 << 20 || getrandom(&random, sizeof random, 0) < 0)
		return OUT_OF_MEMORY;
	sprintf(name, NAME_FORMAT, header.kind, pci_bus(header.gpu), header.size / PAGE, random >> 4);
	memcpy(header.name, name, NAME_TEXT);
	/* It gets its name only once it has its lock, or another process would take it for free. */
	int fd = locked(mkostemp(path_of(".XXXXXX", draft), O_CLOEXEC));
	if (fd < 0)
		return OPERATING_SYSTEM;
	if (fchmod(fd, 0666) || ftruncate(fd, HEADER + header.size) || write(fd, &header, sizeof header) < 0 ||
	    rename(draft, path_of(header.name, path)))
		abort();
	if ((on_gpu && sum(header.gpu, false, NULL) > capacity && sum(header.gpu, true, NULL) > capacity) ||
	    (header.kind != MULTICAST && number_setting("dirty") && !soil(fd, header.size))) {
		unlink(path);
		close(fd);
		return OUT_OF_MEMORY;
	}
	return (*made = hold(fd)) ? OK : OUT_OF_MEMORY;
}
