/* verbs_addresses IP...: for each, what rdma_cm is given in its place, and what the job is shown for it. */
#include <arpa/inet.h>
#include <stdio.h>

#include "cm_id.h"

int main(int argc, char **argv)
{
	GATE();
	for (int i = 2; i < 2 * argc; i++) {
		const int family = strchr(argv[i / 2], ':') ? AF_INET6 : AF_INET;
		struct sockaddr_in6 address = { .sin6_family = family };
		void *ip = family == AF_INET6 ? (void *)&address.sin6_addr : &((struct sockaddr_in *)&address)->sin_addr;
		char text[INET6_ADDRSTRLEN];

		inet_pton(family, argv[i / 2], ip);
		cm_convert_address(&(struct cm_id){ 0 }, &address, i % 2);
		printf(i % 2 ? "%s\n" : "%s ", inet_ntop(family, ip, text, sizeof(text)));
	}
	return 0;
}
