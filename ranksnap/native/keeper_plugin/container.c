/*
 * Takes CRIU into a job's mounts, where those are not the node's own and so cannot be trusted.
 *
 * CRIU starts among the node's files. By the time that it starts its plugins it has loaded its libraries
 * and probed the kernel, and has not yet looked at the job. The invariant: from the moment that it
 * enters, it runs no program and loads no code by a name that the job's mounts resolve. The keeper
 * preloads this file, so that it stands in for the two calls through which CRIU runs programs, and names
 * the plugins' folder by a descriptor.
 */
#include <dlfcn.h>
#include <errno.h>
#include <execinfo.h>
#include <fcntl.h>
#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include <criu-plugin.h>

#include "rights.h"

#define MOST_ARGUMENTS 32

static bool entered;

static int fail(const char *what)
{
	dprintf(STDERR_FILENO, "Error (ranksnap_keeper): cannot %s: %m\n", what);
	return -1;
}

static bool stands_in(void)
{
	Dl_info ours, used;

	return dladdr(&entered, &ours) && dladdr(dlsym(RTLD_DEFAULT, "execvp"), &used) &&
	       ours.dli_fbase == used.dli_fbase;
}

/* RANKSNAP_ENTER holds two descriptors: the job's mount namespace, and its root folder. */
static int enter(int stage)
{
	const char *order = getenv("RANKSNAP_ENTER");
	int mounts, root;
	void *frame;

	(void)stage;
	if (!order)
		return 0;
	errno = EINVAL;
	if (sscanf(order, "%d %d", &mounts, &root) != 2 || !stands_in())
		return fail("guard CRIU");
	/* CRIU prints a backtrace when it crashes, and the first one loads libgcc_s. */
	errno = ELIBACC;
	if (!backtrace(&frame, 1))
		return fail("load libgcc_s");
	entered = true;
	if (setns(mounts, CLONE_NEWNS) || fchdir(root) || chroot("."))
		return fail("enter the job's mounts");
	if (!rights_confine())
		return fail("take the rights of the job's user");
	return close(mounts) || close(root) ? -1 : 0;
}
CR_PLUGIN_REGISTER("ranksnap_keeper", enter, cr_plugin_dummy_exit)

int execvp(const char *file, char *const argv[])
{
	if (entered) {
		errno = EPERM;
		return -1;
	}
	return execvpe(file, argv, environ);
}

int execlp(const char *file, const char *first, ...)
{
	char *argv[MOST_ARGUMENTS + 1] = { (char *)first };
	va_list list;

	va_start(list, first);
	for (int i = 1; i < MOST_ARGUMENTS && argv[i - 1]; i++)
		argv[i] = va_arg(list, char *);
	va_end(list);
	return execvp(file, argv);
}
