/*
 * Memory is a sparse file in the driver's folder: a header, and then the bytes. Every open file description of it
 * has a read lock, which the kernel drops with the last descriptor or mapping. So a file without a lock is free.
 */
#include "driver.h"

#include <dirent.h>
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

/* Removes the file if it is free. */
static bool is_alive(const char *name)
{
	char path[PATH_MAX];
	struct flock lock = { .l_type = F_WRLCK };
	int fd = open(path_of(name, path), O_RDONLY | O_CLOEXEC);

	if (fd < 0)
		return false;
	if (!fcntl(fd, F_OFD_GETLK, &lock) && lock.l_type == F_UNLCK)
		unlink(path);
	close(fd);
	return lock.l_type != F_UNLCK;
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
	header.magic = MAGIC;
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
