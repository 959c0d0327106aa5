/*
 * Lets a root that lacks CAP_SYS_RESOURCE dump another user's processes. It acts where it is preloaded.
 *
 * CRIU needs that capability only to read their limits, which /proc shows to anyone. The kernel would
 * also answer a CRIU that had the user's ids, but then the user could signal it.
 */
#include <dlfcn.h>
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

/* /proc/PID/limits has a heading, and then one row for each limit, in the order of their numbers. */
#define NAME_WIDTH 26

static rlim64_t parse_limit(const char *text)
{
	return strcmp(text, "unlimited") ? strtoull(text, NULL, 10) : RLIM64_INFINITY;
}

static long read_limit(pid_t pid, int resource, struct rlimit64 *limit)
{
	char path[32], row[128], soft[24], hard[24];
	int rows = 0;
	FILE *file;

	snprintf(path, sizeof(path), "/proc/%d/limits", pid);
	file = fopen(path, "re");
	if (!file)
		return -1;
	while (rows < resource + 2 && fgets(row, sizeof(row), file))
		rows++;
	fclose(file);
	if (rows < resource + 2 || strlen(row) < NAME_WIDTH ||
	    sscanf(row + NAME_WIDTH, "%23s %23s", soft, hard) != 2) {
		errno = EINVAL;
		return -1;
	}
	limit->rlim_cur = parse_limit(soft);
	limit->rlim_max = parse_limit(hard);
	return 0;
}

long syscall(long number, ...)
{
	static long (*real)(long, ...);
	long arg[6], result;
	va_list list;

	if (!real)
		real = dlsym(RTLD_NEXT, "syscall");
	va_start(list, number);
	for (int i = 0; i < 6; i++)
		arg[i] = va_arg(list, long);
	va_end(list);
	result = real(number, arg[0], arg[1], arg[2], arg[3], arg[4], arg[5]);
	if (number == SYS_prlimit64 && result < 0 && errno == EPERM && !arg[2] && arg[3])
		return read_limit(arg[0], arg[1], (struct rlimit64 *)arg[3]);
	return result;
}
