#include "descriptors.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <sys/param.h>
#include <sys/resource.h>
#include <sys/select.h>
#include <unistd.h>

enum { PLACEHOLDER = 59, MARKED = 60, MULTICAST = 1, CLAIMED = 2 };

/* The job's init. In any other job's PID namespace, the kernel reports such an owner as 0. */
#define OWNER 1
#define ROOM_STEP 1024

/* How many more may be kept before the limit is raised again. */
static atomic_int room;

static void raise_limit(void)
{
	struct rlimit limit;

	room += ROOM_STEP;
	if (getrlimit(RLIMIT_NOFILE, &limit))
		return;
	limit.rlim_cur = MIN(MAX(limit.rlim_cur, FD_SETSIZE) + ROOM_STEP, limit.rlim_max);
	setrlimit(RLIMIT_NOFILE, &limit);
}

/* The low numbers are left to the job, since select() can use no others. */
int descriptor_keep(int fd)
{
	int kept = room > 0 ? fcntl(fd, F_DUPFD_CLOEXEC, FD_SETSIZE) : -1;

	if (kept < 0) {
		raise_limit();
		kept = fcntl(fd, F_DUPFD_CLOEXEC, FD_SETSIZE);
	}
	if (kept < 0)
		kept = fcntl(fd, F_DUPFD_CLOEXEC, 0);
	room -= kept >= 0;
	return kept;
}

void descriptor_close(int kept)
{
	if (kept >= 0)
		room += !close(kept);
}

/* Its flags, or -1. */
static int marks(int fd)
{
	const int signal = fcntl(fd, F_GETSIG);

	return (signal & ~(MULTICAST | CLAIMED)) == MARKED && fcntl(fd, F_GETOWN) == OWNER ? signal : -1;
}

void descriptor_mark(int fd, bool multicast)
{
	if (descriptor_is_marked(fd))
		return;
	fcntl(fd, F_SETOWN, OWNER);
	fcntl(fd, F_SETSIG, MARKED | (multicast ? MULTICAST : 0));
}

bool descriptor_is_marked(int fd)
{
	return marks(fd) >= 0;
}

bool descriptor_is_multicast(int fd)
{
	return descriptor_is_marked(fd) && marks(fd) & MULTICAST;
}

void descriptor_claim(int fd)
{
	fcntl(fd, F_SETSIG, marks(fd) | CLAIMED);
}

bool descriptor_is_claimed(int fd)
{
	return descriptor_is_marked(fd) && marks(fd) & CLAIMED;
}

static bool replace(int fd, int with)
{
	return dup3(with, fd, fcntl(fd, F_GETFD) & FD_CLOEXEC ? O_CLOEXEC : 0) == fd;
}

bool descriptor_park(int fd)
{
	int placeholder;
	bool done;

	if (!descriptor_is_marked(fd))
		return true;
	placeholder = open("/dev/null", O_RDONLY | O_CLOEXEC);
	done = !fcntl(placeholder, F_SETSIG, PLACEHOLDER) && replace(fd, placeholder);
	close(placeholder);
	return done;
}

/* One that was never parked is replaced too, since its block may have been renewed. */
bool descriptor_unpark(int fd, int exported, bool multicast)
{
	if (fcntl(fd, F_GETSIG) != PLACEHOLDER && !descriptor_is_marked(fd))
		return true;
	descriptor_mark(exported, multicast);
	return replace(fd, exported);
}
