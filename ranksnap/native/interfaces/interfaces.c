/*
 * Shows a moved job the addresses that it knows, when it lists the node's interfaces. Otherwise it would
 * learn the real ones, and after a swap those stand for its other nodes.
 *
 * The keeper writes the file `addresses.table` in the control folder. The first line `own KNOWN REAL` with
 * a given real address says what is shown for it. A job that has never moved has no such file.
 */
#include <arpa/inet.h>
#include <errno.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>

#include "control.h"
#include "loaded.h"

/* Not from the environment, which a program may have cleared. */
#define TABLE "/dev/shm/.ranksnap/ctl/addresses.table"

static void show(FILE *table, struct sockaddr *address)
{
	char line[128];
	struct in6_addr parsed;

	if (!address || (address->sa_family != AF_INET && address->sa_family != AF_INET6))
		return;
	int family = address->sa_family;
	void *ip = family == AF_INET ? (void *)&((struct sockaddr_in *)address)->sin_addr :
				       (void *)&((struct sockaddr_in6 *)address)->sin6_addr;

	rewind(table);
	while (fgets(line, sizeof(line), table)) {
		char *rest = line, *words = control_line(&rest);
		const char *kind = control_word(&words), *known = control_word(&words), *real = control_word(&words);

		if (real && !strcmp(kind, "own") && inet_pton(family, real, &parsed) == 1 &&
		    !memcmp(&parsed, ip, family == AF_INET ? sizeof(struct in_addr) : sizeof(parsed))) {
			inet_pton(family, known, ip);
			return;
		}
	}
}

static FILE *open_table(void)
{
	int before = errno;
	FILE *table = fopen(TABLE, "re");

	errno = before;
	return table;
}

int getifaddrs(struct ifaddrs **list)
{
	static _Atomic(void *) cache;
	int (*real)(struct ifaddrs **) = next_function(&cache, "getifaddrs");
	int result = real(list);
	FILE *table = result ? NULL : open_table();

	if (table) {
		for (struct ifaddrs *each = *list; each; each = each->ifa_next)
			show(table, each->ifa_addr);
		fclose(table);
	}
	return result;
}

static void show_each(struct ifreq *interfaces, size_t count)
{
	FILE *table = interfaces ? open_table() : NULL;

	if (table) {
		for (size_t i = 0; i < count; i++)
			show(table, &interfaces[i].ifr_addr);
		fclose(table);
	}
}

int ioctl(int fd, unsigned long request, ...)
{
	static _Atomic(void *) cache;
	int (*real)(int, unsigned long, ...) = next_function(&cache, "ioctl");
	va_list rest;

	va_start(rest, request);
	void *argument = va_arg(rest, void *);
	va_end(rest);
	if (request != SIOCGIFADDR && request != SIOCGIFCONF)
		return real(fd, request, argument);
	int result = real(fd, request, argument);
	struct ifconf *all = argument;

	if (!result && request == SIOCGIFADDR)
		show_each(argument, 1);
	else if (!result)
		show_each(all->ifc_req, all->ifc_len / sizeof(struct ifreq));
	return result;
}
