/* A dma-buf does not say which addresses it was made of, so that is noted here. See ../verbs/dmabuf.c. */
#include "dmabufs.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "contexts.h"
#include "loaded.h"
#include "owning.h"
#include "table.h"

enum { AS_DMABUF = 1, BUFFER_ID = 7 };

int cuMemGetHandleForAddressRange(int *fd, uintptr_t address, size_t size, int type, uint64_t flags);

struct exported {
	struct span span; /* `first` is the inode */
	dev_t device;
	struct timespec made; /* after a restore, another file may have those numbers */
	struct dmabuf_origin origin;
	bool open;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct table exports;

static struct exported *find(int fd)
{
	struct stat file;
	struct exported *found = exports.count && !fstat(fd, &file) ? table_find(&exports, file.st_ino, 1) : NULL;

	return found && found->device == file.st_dev && !memcmp(&found->made, &file.st_ctim, sizeof(found->made)) ?
		       found : NULL;
}

static bool mark_open(int fd)
{
	struct exported *found = find(fd);

	return found && (found->open = true);
}

static void forget(struct exported *old)
{
	table_remove(&exports, &old->span);
	free(old);
}

/* Nothing tells us of a close. */
static void forget_closed(void)
{
	static size_t due;

	if (exports.count < due + 256 || !for_each_descriptor(mark_open))
		return;
	FOR_EACH(struct exported, each, &exports)
		if (each->open)
			each->open = false;
		else
			forget(each);
	due = 2 * exports.count;
}

static void note(int fd, const struct dmabuf_origin *origin)
{
	struct exported *entry;
	struct stat file;

	if (fstat(fd, &file))
		return;
	LOCKED(&lock);
	if ((entry = table_find(&exports, file.st_ino, 1)))
		forget(entry);
	entry = enough(malloc(sizeof(*entry)));
	*entry = (struct exported){ { file.st_ino, 1 }, file.st_dev, file.st_ctim, *origin, false };
	table_add(&exports, &entry->span);
	forget_closed();
}

bool ranksnap_gate_find_dmabuf(int fd, struct dmabuf_origin *origin)
{
	const struct exported *found;

	LOCKED(&lock);
	if ((found = find(fd)))
		*origin = found->origin;
	return found;
}

/* As the job would be told it, which for owned memory outlasts a checkpoint. 0 where nothing is mapped. */
static uint64_t buffer_id(uintptr_t address)
{
	int (*get_attribute)(void *, int, uintptr_t) = loaded_function(LIBCUDA, "cuPointerGetAttribute");
	uint64_t id = 0;

	return get_attribute(&id, BUFFER_ID, address) ? 0 : id;
}

static bool was_freed(const struct dmabuf_origin *origin)
{
	for (ssize_t at = origin->size - getpagesize(); at > 0; at -= GRANULE)
		if (!buffer_id(origin->address + at))
			return true;
	return buffer_id(origin->address) != origin->buffer_id;
}

struct attempt {
	const struct dmabuf_origin *origin;
	int *fd, status;
};

static bool try_in(void *context, int device, void *argument)
{
	struct attempt *attempt = argument;
	const struct dmabuf_origin *origin = attempt->origin;

	if (context && device != origin->device)
		return true;
	attempt->status = CU(cuMemGetHandleForAddressRange, attempt->fd, origin->address, origin->size, AS_DMABUF,
			     origin->flags);
	return false;
}

int ranksnap_gate_export_dmabuf(const struct dmabuf_origin *origin, int *fd)
{
	struct attempt attempt = { origin, fd, INVALID_CONTEXT };

	gate_exempt_thread();
	if (contexts_visit(try_in, &attempt))
		try_in(NULL, -1, &attempt);
	if (!attempt.status)
		note(*fd, origin);
	return attempt.status && was_freed(origin) ? DMABUF_FREED : attempt.status;
}

static int get_handle(int *fd, uintptr_t address, size_t size, int type, uint64_t flags)
{
	static _Atomic uint64_t serial;
	const int status = DRIVER(get_handle)(fd, address, size, type, flags);

	if (!status && type == AS_DMABUF) {
		struct dmabuf_origin origin = { ++serial, address, size, flags, buffer_id(address), -1 };

		CU(cuCtxGetDevice, &origin.device);
		note(*fd, &origin);
	}
	return status;
}

const struct observer dmabuf_observers[] = {
	{ "cuMemGetHandleForAddressRange", get_handle },
	{ 0 },
};

/* A child cannot export its parent's memory. */
static void in_child(void)
{
	pthread_mutex_init(&lock, NULL);
	exports = (struct table){ 0 };
}

__attribute__((constructor)) static void watch_forks(void)
{
	pthread_atfork(NULL, NULL, in_child);
}
