/* The job's IP addresses, as the keeper lists them for ordinary sockets. A job that never moved has no list. */
#include "hosts.h"

#include <arpa/inet.h>
#include <stdlib.h>
#include <string.h>

#include "control.h"
#include "ids.h"

static struct host {
	struct in6_addr known, real;
	bool own;
} *hosts;
static size_t count;

static bool take_ip(char **line, struct in6_addr *ip)
{
	const char *word = control_word(line);

	*ip = (struct in6_addr){ .s6_addr = { [10] = 0xff, [11] = 0xff } };
	return word && (inet_pton(AF_INET, word, &ip->s6_addr[12]) == 1 || inet_pton(AF_INET6, word, ip) == 1);
}

static bool parse(char *text)
{
	size_t lines = 1;
	struct host *fresh, *next;

	for (const char *at = text; at && *at; at++)
		lines += *at == '\n';
	if (!(next = fresh = calloc(lines, sizeof(*fresh))))
		return false;
	for (char *line; (line = control_line(&text));) {
		const char *kind = control_word(&line) ?: "";

		next->own = !strcmp(kind, "own");
		next += (next->own || !strcmp(kind, "peer")) && take_ip(&line, &next->known) && take_ip(&line, &next->real);
	}
	free(hosts);
	hosts = fresh;
	count = next - fresh;
	return true;
}

bool hosts_load(void)
{
	return table_load("addresses.table", parse);
}

/* Several nodes can have one address, on a local bridge. A node's own then wins. */
void hosts_convert(void *ip, bool from_real)
{
	for (int own = 1; own >= 0; own--)
		for (const struct host *host = hosts; host < hosts + count; host++)
			if (host->own == own && !memcmp(from_real ? &host->real : &host->known, ip, sizeof(host->real))) {
				memcpy(ip, from_real ? &host->known : &host->real, sizeof(host->real));
				return;
			}
}
