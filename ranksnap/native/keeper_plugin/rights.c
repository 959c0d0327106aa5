#include "rights.h"

#include <errno.h>
#include <fcntl.h>
#include <grp.h>
#include <linux/capability.h>
#include <linux/magic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/fsuid.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/syscall.h>
#include <unistd.h>

#define MOST_GROUPS 256

/* The capabilities that CRIU does without. It can always look, which it needs for /proc and for file handles. */
#define BIT(name) (1u << CAP_##name)
#define AS_ROOT 0
#define LOOKING (BIT(CHOWN) | BIT(DAC_OVERRIDE) | BIT(FOWNER) | BIT(FSETID) | BIT(LINUX_IMMUTABLE) | BIT(MKNOD))
#define AS_USER (LOOKING | BIT(DAC_READ_SEARCH))

static bool confined;
static uid_t user;
static struct stat images, jobs_proc;

static void act(unsigned without)
{
	struct __user_cap_header_struct header = { .version = _LINUX_CAPABILITY_VERSION_3 };
	struct __user_cap_data_struct sets[2];
	const int error = errno;

	if (syscall(SYS_capget, &header, sets))
		abort();
	sets[0].effective = sets[0].permitted & ~without;
	if (syscall(SYS_capset, &header, sets))
		abort();
	errno = error;
}

bool rights_confine(void)
{
	const char *order = getenv("RANKSNAP_AS_USER");
	gid_t group, groups[MOST_GROUPS];
	int folder, length, count = 0;

	if (!order)
		return true;
	errno = EINVAL;
	if (sscanf(order, "%d %u %u%n", &folder, &user, &group, &length) != 3)
		return false;
	while (count < MOST_GROUPS && sscanf(order += length, "%u%n", &groups[count], &length) == 1)
		count++;
	if (fstat(folder, &images) || stat("/proc", &jobs_proc) || setgroups(count, groups))
		return false;
	setfsgid(group);
	setfsuid(user);
	act(LOOKING);
	errno = EPERM;
	return confined = (uid_t)setfsuid(-1) == user && (gid_t)setfsgid(-1) == group;
}

/* CRIU opens its own files from such a folder, and the job's from the job's root. */
static bool is_crius(int folder)
{
	struct statfs kind;
	struct stat found;

	return folder >= 0 && !fstat(folder, &found) && !fstatfs(folder, &kind) &&
	       ((found.st_dev == images.st_dev && found.st_ino == images.st_ino) || kind.f_type == PROC_SUPER_MAGIC);
}

/* A file's owner could give itself the right. And the job's processes are root's until they are whole. */
static int open_if_owned(int folder, const char *name, int flags)
{
	const int held = openat(folder, name, O_PATH | O_CLOEXEC | (flags & O_NOFOLLOW));
	struct stat found;
	char path[32];
	int fd = -1;

	if (held >= 0 && !fstat(held, &found) && (found.st_uid == user || found.st_dev == jobs_proc.st_dev)) {
		snprintf(path, sizeof(path), "/proc/self/fd/%d", held);
		act(AS_ROOT);
		fd = open(path, flags & ~O_NOFOLLOW);
	}
	if (held >= 0)
		close(held);
	errno = EACCES;
	return fd;
}

int rights_open(int folder, const char *name, int flags, mode_t mode)
{
	int fd;

	if (!confined)
		return openat(folder, name, flags, mode);
	act(is_crius(folder) ? AS_ROOT : AS_USER);
	fd = openat(folder, name, flags, mode);
	if (fd < 0 && errno == EACCES && !(flags & O_CREAT) && (flags & O_TMPFILE) != O_TMPFILE)
		fd = open_if_owned(folder, name, flags);
	act(LOOKING);
	return fd;
}
