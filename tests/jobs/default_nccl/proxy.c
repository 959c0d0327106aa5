/*
 * The thread that gives the node's other ranks descriptors, over an abstract Unix socket. It exports a stored
 * handle anew for each request, at any time in the job's life, and closes the descriptor once it is sent.
 */
#include <stddef.h>
#include <sys/un.h>

#include "library.h"

struct address { struct sockaddr_un un; socklen_t length; };

static _Atomic uint64_t offers[OFFERS];
static char prefix[64];

static struct address address_of(const char *role, int rank)
{
	struct address address = { .un.sun_family = AF_UNIX };

	address.length = offsetof(struct sockaddr_un, sun_path) + 1 +
			 sprintf(address.un.sun_path + 1, "%s-%s-%d", prefix, role, rank);
	return address;
}

static int bound(const char *role)
{
	const struct address address = address_of(role, device);
	const int fd = socket(AF_UNIX, SOCK_DGRAM, 0);

	CHECK(!bind(fd, (void *)&address.un, address.length));
	return fd;
}

#define MESSAGE(message)                                                  \
	_Alignas(struct cmsghdr) char space[CMSG_SPACE(sizeof(int))] = ""; \
	struct msghdr message = { .msg_iov = &(struct iovec){ (char[1]){ 0 }, 1 }, .msg_iovlen = 1, \
				  .msg_control = space, .msg_controllen = sizeof space }

static void *serve(void *argument)
{
	const int fd = (intptr_t)argument;

	driver_join();
	for (;;) {
		struct address client = { .length = sizeof client.un };
		enum offer offer;
		MESSAGE(answer);

		CHECK(recvfrom(fd, &offer, sizeof offer, 0, (void *)&client.un, &client.length) == sizeof offer);
		while (!offers[offer])
			rest();
		struct cmsghdr *rights = CMSG_FIRSTHDR(&answer);
		*rights = (struct cmsghdr){ CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS };
		CU(cuMemExportToShareableHandle, CMSG_DATA(rights), offers[offer], AS_DESCRIPTOR, 0);
		answer.msg_name = &client.un;
		answer.msg_namelen = client.length;
		CHECK(sendmsg(fd, &answer, 0) == 1 && !close(*(int *)CMSG_DATA(rights)));
	}
	return NULL;
}

void proxy_start(const char *name)
{
	pthread_t thread;

	snprintf(prefix, sizeof prefix, "%s", name);
	CHECK(!pthread_create(&thread, NULL, serve, (void *)(intptr_t)bound("proxy")));
}

void proxy_offer(enum offer offer, uint64_t handle) { offers[offer] = handle; }

uint64_t proxy_import(int peer, enum offer offer)
{
	const struct address proxy = address_of("proxy", peer);
	const int fd = bound("client");
	uint64_t handle;
	MESSAGE(answer);

	while (sendto(fd, &offer, sizeof offer, 0, (void *)&proxy.un, proxy.length) < 0)
		rest();
	CHECK(recvmsg(fd, &answer, 0) == 1 && CMSG_FIRSTHDR(&answer) && !close(fd));
	const int descriptor = *(int *)CMSG_DATA(CMSG_FIRSTHDR(&answer));
	CU(cuMemImportFromShareableHandle, &handle, descriptor, AS_DESCRIPTOR);
	CHECK(!close(descriptor));
	return handle;
}
