/*
 * Keeps a rank's GPU memory out of its CRIU image.
 *
 * To checkpoint, the driver maps anonymous memory and copies the GPU's into it. While the keeper has
 * armed this library, such a mapping is made of a file that the keeper has already filled with huge
 * pages. The file is unmapped for the dump, and mapped again for the driver's restore call. Nothing here
 * relies on how the driver uses the memory; a driver that asks for it otherwise gets no file.
 *
 *   connect NAME       connect to the keeper's abstract socket, on which it then sends the file
 *   arm THREADS        take the file, and serve the driver's next large mappings from it
 *   detach             swap the file for a reservation; answers with the number of bytes that it holds
 *   attach THREADS     take the file, and put it back
 *   finish             after the driver's restore call: leave nothing redirected
 *   status             answers with the number of bytes that are detached
 */
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#include "control.h"
#include "copy.h"
#include "loaded.h"

#define VERSION 1
#define HUGE_PAGE ((size_t)2 << 20)
#define MOST_REGIONS 64
#define WRITABLE (PROT_READ | PROT_WRITE)
#define ANONYMOUS (MAP_PRIVATE | MAP_ANONYMOUS)
#define COUNT(array) (sizeof(array) / sizeof(*(array)))

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct region {
	char *start; /* NULL once the driver has unmapped it */
	size_t length, offset;
} regions[MOST_REGIONS];
static unsigned region_count;
static size_t file_size, file_used;
static int keeper = -1, file = -1;
static bool detached;

static size_t round_up(size_t value)
{
	return (value + HUGE_PAGE - 1) & ~(HUGE_PAGE - 1);
}

static void close_once(int *fd)
{
	if (*fd >= 0)
		close(*fd);
	*fd = -1;
}

/* The kernel aligns a mapping of a file with huge pages to them. */
static void *map_file(size_t length)
{
	char *start = mmap(NULL, length, WRITABLE, MAP_SHARED, file, file_used);

	if (start == MAP_FAILED)
		return start;
	madvise(start, length, MADV_DONTFORK);
	regions[region_count++] = (struct region){ start, length, file_used };
	file_used += round_up(length);
	return start;
}

static void *staged_mmap(void *address, size_t length, int protection, int flags, int fd, off_t offset)
{
	void *start = MAP_FAILED;

	if (!address && length >= HUGE_PAGE && protection == WRITABLE && flags == (ANONYMOUS | MAP_POPULATE)) {
		LOCKED(&lock);
		if (file >= 0 && region_count < MOST_REGIONS && round_up(length) <= file_size - file_used)
			start = map_file(length);
	}
	return start != MAP_FAILED ? start : mmap(address, length, protection, flags, fd, offset);
}

/* What the driver has given back, even in part, may be somebody else's by the time of a detach. */
static int staged_munmap(void *address, size_t length)
{
	pthread_mutex_lock(&lock);
	for (struct region *r = regions; r < regions + region_count; r++)
		if (r->start && (char *)address < r->start + r->length && r->start < (char *)address + length)
			r->start = NULL;
	pthread_mutex_unlock(&lock);
	return munmap(address, length);
}

static struct {
	const char *name;
	void *ours, *theirs;
} imports[] = {
	{ "munmap", staged_munmap, NULL },
	{ "mmap", staged_mmap, NULL },
	{ "mmap64", staged_mmap, NULL },
	{ "memcpy", copy_in_parallel, NULL },
};

/* Without munmap, the first, the end of a region would go unseen. */
static void redirect(void)
{
	for (unsigned i = 0; i < COUNT(imports) && (!i || imports[0].theirs); i++)
		if (!imports[i].theirs)
			imports[i].theirs = swap_import(LIBCUDA, imports[i].name, imports[i].ours);
}

static void stop_redirecting(void)
{
	for (unsigned i = 0; i < COUNT(imports); i++) {
		if (imports[i].theirs)
			swap_import(LIBCUDA, imports[i].name, imports[i].theirs);
		imports[i].theirs = NULL;
	}
}

static int connect_to_keeper(const char *name)
{
	struct sockaddr_un address = { .sun_family = AF_UNIX };
	const size_t length = strlen(name);

	if (length >= sizeof(address.sun_path))
		return ENAMETOOLONG;
	memcpy(address.sun_path + 1, name, length);
	close_once(&keeper);
	keeper = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
	/* Not through the C library: in a replica, that would lead to a name of the replica's own. */
	return syscall(SYS_connect, keeper, &address, offsetof(struct sockaddr_un, sun_path) + 1 + length) ? errno : 0;
}

static int receive_file(void)
{
	_Alignas(struct cmsghdr) char space[CMSG_SPACE(sizeof(int))];
	struct iovec byte = { &(char){ 0 }, 1 };
	struct msghdr message = {
		.msg_iov = &byte, .msg_iovlen = 1, .msg_control = space, .msg_controllen = sizeof(space)
	};
	struct stat facts;

	close_once(&file);
	if (recvmsg(keeper, &message, MSG_CMSG_CLOEXEC) > 0 && CMSG_FIRSTHDR(&message))
		memcpy(&file, CMSG_DATA(CMSG_FIRSTHDR(&message)), sizeof(file));
	close_once(&keeper);
	if (fstat(file, &facts))
		return errno;
	file_size = facts.st_size;
	return 0;
}

static size_t bytes_held(void)
{
	for (struct region *r = regions + region_count; r-- > regions;)
		if (r->start)
			return r->offset + round_up(r->length);
	return 0;
}

static int arm(unsigned threads)
{
	int error = detached ? EBUSY : receive_file();

	if (error)
		return error;
	region_count = file_used = 0;
	redirect();
	copy_start(threads);
	return 0;
}

static int detach(void)
{
	copy_stop();
	close_once(&keeper);
	close_once(&file);
	detached = bytes_held();
	for (struct region *r = regions; r < regions + region_count; r++)
		if (r->start && mmap(r->start, r->length, PROT_NONE, ANONYMOUS | MAP_FIXED, -1, 0) == MAP_FAILED)
			return errno;
	return 0;
}

/* Privately, because the file belongs to the checkpoint now, and is being uploaded. */
static int attach(unsigned threads)
{
	int error = receive_file();

	if (!error && file_size < bytes_held())
		error = ENODATA;
	for (struct region *r = regions; detached && !error && r < regions + region_count; r++)
		if (r->start && mmap(r->start, r->length, WRITABLE, MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, file,
				     r->offset) == MAP_FAILED)
			error = errno;
	close_once(&file);
	if (error)
		return error;
	detached = false;
	copy_start(threads);
	return 0;
}

static void finish(void)
{
	copy_stop();
	close_once(&keeper);
	close_once(&file);
	if (!bytes_held())
		stop_redirecting();
}

static unsigned thread_count(char *body)
{
	uint64_t threads;

	return control_number(&body, &threads) ? threads : 1;
}

static enum control_status handle(const char *verb, char *body, struct control_text *answer)
{
	bool known = true;
	int error = 0;

	LOCKED(&lock);
	if (!strcmp(verb, "connect"))
		error = connect_to_keeper(body);
	else if (!strcmp(verb, "arm"))
		error = arm(thread_count(body));
	else if (!strcmp(verb, "detach"))
		error = detach();
	else if (!strcmp(verb, "attach"))
		error = attach(thread_count(body));
	else if (!strcmp(verb, "finish"))
		finish();
	else
		known = !strcmp(verb, "status");
	if (error)
		control_printf(answer, "GPU staging cannot %s: %s", verb, strerror(error));
	else
		control_printf(answer, "%zu", detached ? bytes_held() : 0);
	return !known ? CONTROL_UNKNOWN : error ? CONTROL_FAILED : CONTROL_OK;
}

/* Where the gate is loaded, the driver's threads begin in it. */
extern void *ranksnap_gate_driver_thread(void *) __attribute__((weak));

/* The driver starts a thread when it is initialised. Until then this library does nothing. */
int pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*start)(void *), void *argument)
{
	static typeof(&pthread_create) _Atomic next;

	if (!next)
		next = dlsym(RTLD_NEXT, "pthread_create");
	if (start == ranksnap_gate_driver_thread || is_in_library(start, LIBCUDA))
		control_start("staging", VERSION, handle);
	return next(thread, attributes, start, argument);
}
