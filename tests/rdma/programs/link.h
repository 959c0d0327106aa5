/* What the test programs share: a TCP side channel, an RC connection, and a way to be told to finish. */
#pragma once

#include <arpa/inet.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <netdb.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define CHECK(condition)                                                                              \
	do {                                                                                          \
		if (!(condition)) {                                                                   \
			printf("FAILED %s:%d: %s (%s)\n", __FILE__, __LINE__, #condition, strerror(errno)); \
			fflush(stdout);                                                               \
			_exit(1);                                                                     \
		}                                                                                     \
	} while (0)

#define CHECK_EQUAL(found, expected) \
	CHECK((found) == (expected) || !printf("found %lu, expected %lu\n", (uint64_t)(found), (uint64_t)(expected)))

#define GID_INDEX 1
#define ALL_ACCESS \
	(IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC)

struct endpoint {
	union ibv_gid gid;
	uint64_t address;
	uint32_t qp_number, rkey;
};

/* Listens if `host` is NULL. */
static inline int side_channel(const char *host, const char *port)
{
	struct addrinfo hints = { .ai_family = AF_INET, .ai_flags = AI_PASSIVE }, *found;
	int fd, peer;

	CHECK(!getaddrinfo(host, port, &hints, &found));
	while (fd = socket(AF_INET, SOCK_STREAM, 0), host) {
		if (!connect(fd, found->ai_addr, found->ai_addrlen))
			return fd;
		close(fd);
		usleep(100000);
	}
	setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){ 1 }, sizeof(int));
	CHECK(!bind(fd, found->ai_addr, found->ai_addrlen) && !listen(fd, 1));
	CHECK((peer = accept(fd, NULL, NULL)) >= 0);
	close(fd);
	return peer;
}

static inline void exchange(int fd, const void *ours, void *theirs, ssize_t size)
{
	CHECK(write(fd, ours, size) == size && recv(fd, theirs, size, MSG_WAITALL) == size);
}

static inline void walk_to_rts(int (*modify)(struct ibv_qp *, struct ibv_qp_attr *, int), struct ibv_qp *qp,
			       const struct endpoint *peer)
{
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_INIT,
		.port_num = 1,
		.qp_access_flags = ALL_ACCESS,
		.path_mtu = IBV_MTU_1024,
		.dest_qp_num = peer->qp_number,
		.ah_attr = { .is_global = 1, .port_num = 1, .grh = { peer->gid, .sgid_index = GID_INDEX, .hop_limit = 1 } },
		.rq_psn = 77,
		.sq_psn = 77,
		.max_dest_rd_atomic = 4,
		.max_rd_atomic = 4,
		.min_rnr_timer = 27,
		.timeout = 18,
		.retry_cnt = 7,
		.rnr_retry = 7,
	};

	CHECK(!modify(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
	attr.qp_state = IBV_QPS_RTR;
	CHECK(!modify(qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
					 IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
	attr.qp_state = IBV_QPS_RTS;
	CHECK(!modify(qp, &attr, IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
					 IBV_QP_MAX_QP_RD_ATOMIC));
}

/* Prints `count` about once a second, and says whether the test has made the file named by $FINISH. */
static inline bool report(const char *name, uint64_t count)
{
	static time_t last;
	static bool finish;

	if (time(NULL) != last) {
		last = time(NULL);
		printf("%s at %lu\n", name, count);
		fflush(stdout);
		finish = !access(getenv("FINISH"), F_OK);
	}
	return finish;
}
