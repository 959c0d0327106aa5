/*
 * Gives a replica its own abstract Unix sockets. Their names are shared by all of a node's jobs, and a
 * replica remembers those of its original. So each name gets an ending, which the keeper has written to
 * `replica.ending` in the control folder. Any other job has no such file.
 *
 * `node/keeper/replica/sockets.py` gives the sockets in the image the same ending, by the same rule.
 */
#include <errno.h>
#include <fcntl.h>
#include <stddef.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#include "loaded.h"

/* Not from the environment, which a program may have cleared. */
#define ENDING_FILE "/dev/shm/.ranksnap/ctl/replica.ending"
#define MARK "~rs"
#define PATH_AT offsetof(struct sockaddr_un, sun_path)

enum { ENDING_BYTES = 11, DRAWN_BYTES = 6 };

static _Atomic(void *) next_bind, next_connect, next_sendto, next_sendmsg;
#define NEXT(name) ((typeof(&name))next_function(&next_##name, #name))

/* Ahead of time, since a signal's handler may make the first call. */
__attribute__((constructor)) static void look_up(void)
{
	(void)NEXT(bind), (void)NEXT(connect), (void)NEXT(sendto), (void)NEXT(sendmsg);
}

struct renamed {
	struct sockaddr_un address;
	socklen_t length;
};

/* By system calls, which are no cancellation points, and are safe in a signal's handler. */
static bool read_ending(char *ending)
{
	const int before = errno, fd = syscall(SYS_openat, AT_FDCWD, ENDING_FILE, O_RDONLY | O_CLOEXEC);
	const bool found = fd >= 0 && syscall(SYS_read, fd, ending, ENDING_BYTES) == ENDING_BYTES;

	if (fd >= 0)
		syscall(SYS_close, fd);
	errno = before;
	return found;
}

static bool is_renamed(const void *address, socklen_t length, struct renamed *to)
{
	const struct sockaddr_un *from = address;
	char ending[ENDING_BYTES];

	if (!from || length <= PATH_AT || length > sizeof(*from) || from->sun_family != AF_UNIX ||
	    from->sun_path[0] || !read_ending(ending))
		return false;
	size_t kept = length - PATH_AT;

	/* A name that the job has read back has an ending already, which may be that of its original. */
	if (kept > ENDING_BYTES && !memcmp(from->sun_path + kept - ENDING_BYTES, MARK, strlen(MARK)))
		kept -= ENDING_BYTES;
	if (kept > sizeof(from->sun_path) - ENDING_BYTES)
		kept = sizeof(from->sun_path) - ENDING_BYTES;
	memcpy(&to->address, from, PATH_AT + kept);
	memcpy(to->address.sun_path + kept, ending, ENDING_BYTES);
	to->length = PATH_AT + kept + ENDING_BYTES;
	return true;
}

/* A name that the kernel has chosen since the restore has no ending. It is a NUL and five hexadecimal digits. */
static bool stands(ssize_t result, const void *address, socklen_t length)
{
	const char *name = ((const struct sockaddr_un *)address)->sun_path;

	if (result >= 0 || errno != ECONNREFUSED || length != PATH_AT + DRAWN_BYTES)
		return true;
	for (int i = 1; i < DRAWN_BYTES; i++)
		if (!name[i] || !strchr("0123456789abcdef", name[i]))
			return true;
	return false;
}

int bind(int fd, __CONST_SOCKADDR_ARG address, socklen_t length)
{
	struct renamed own;

	if (is_renamed(address.__sockaddr__, length, &own))
		return NEXT(bind)(fd, &own.address, own.length);
	return NEXT(bind)(fd, address, length);
}

int connect(int fd, __CONST_SOCKADDR_ARG address, socklen_t length)
{
	struct renamed own;

	if (is_renamed(address.__sockaddr__, length, &own)) {
		const int result = NEXT(connect)(fd, &own.address, own.length);

		if (stands(result, address.__sockaddr__, length))
			return result;
	}
	return NEXT(connect)(fd, address, length);
}

ssize_t sendto(int fd, const void *data, size_t size, int flags, __CONST_SOCKADDR_ARG address, socklen_t length)
{
	struct renamed own;

	if (is_renamed(address.__sockaddr__, length, &own)) {
		const ssize_t result = NEXT(sendto)(fd, data, size, flags, &own.address, own.length);

		if (stands(result, address.__sockaddr__, length))
			return result;
	}
	return NEXT(sendto)(fd, data, size, flags, address, length);
}

ssize_t sendmsg(int fd, const struct msghdr *message, int flags)
{
	struct renamed own;

	if (message && is_renamed(message->msg_name, message->msg_namelen, &own)) {
		struct msghdr changed = *message;

		changed.msg_name = &own.address;
		changed.msg_namelen = own.length;
		const ssize_t result = NEXT(sendmsg)(fd, &changed, flags);

		if (stands(result, message->msg_name, message->msg_namelen))
			return result;
	}
	return NEXT(sendmsg)(fd, message, flags);
}
