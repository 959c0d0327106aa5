/*
 * Has a dump list each process's pages and write none of them, since the keeper copies them faster. It acts
 * where it is preloaded, and RANKSNAP_NO_PAGES is a descriptor of /dev/null.
 *
 * CRIU makes the file of pages right after their table, whose name tells whose they are. Shared memory has
 * tables of another name, and stays CRIU's to write.
 */
#include <ctype.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "rights.h"

#define TABLE "pagemap-"
#define PAGES "pages-"

static bool begins(const char *text, const char *start)
{
	return !strncmp(text, start, strlen(start));
}

int openat64(int folder, const char *name, int flags, ...)
{
	static bool of_process;
	const char *nowhere = flags & O_CREAT ? getenv("RANKSNAP_NO_PAGES") : NULL;
	mode_t mode = 0;
	va_list list;

	if (flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE) {
		va_start(list, flags);
		mode = va_arg(list, mode_t);
		va_end(list);
	}
	if (nowhere && begins(name, TABLE))
		of_process = isdigit((unsigned char)name[strlen(TABLE)]);
	if (nowhere && begins(name, PAGES) && of_process) {
		of_process = false;
		return fcntl(atoi(nowhere), F_DUPFD_CLOEXEC, 0);
	}
	return rights_open(folder, name, flags, mode);
}
