/*
 * cm_anew PORT [HOST]: in each round, both ends bind rdma_cm ids to the addresses that their nodes had at the start,
 * connect, and check that they are told those addresses. Once $FINISH.again exists, the client also brings a path of
 * its own that leads nowhere, as one does that ibacm has looked up by an old address. The server's listener lasts, on
 * a port that the kernel chose, and is replaced in every other round once that file exists.
 */
#include <rdma/rdma_verbs.h>

#include "link.h"

static bool same_host(const struct sockaddr *found, const struct sockaddr_in *wanted)
{
	return found->sa_family == AF_INET && ((const struct sockaddr_in *)found)->sin_addr.s_addr == wanted->sin_addr.s_addr;
}

static struct rdma_cm_id *endpoint(struct rdma_addrinfo where)
{
	struct ibv_qp_init_attr init = { .cap = { 1, 1, 1, 1, 8 }, .qp_type = IBV_QPT_RC, .sq_sig_all = 1 };
	struct rdma_cm_id *id;

	where.ai_family = AF_INET;
	where.ai_qp_type = IBV_QPT_RC;
	where.ai_port_space = RDMA_PS_TCP;
	where.ai_src_len = sizeof(struct sockaddr_in);
	CHECK(!rdma_create_ep(&id, &where, NULL, &init));
	return id;
}

int main(int argc, char **argv)
{
	const bool is_client = argc > 2;
	const int fd = side_channel(argv[2], argv[1]);
	const char *name = is_client ? "cm_anew client" : "cm_anew server";
	struct ibv_path_data nowhere = { .flags = IBV_PATH_FLAG_GMP | IBV_PATH_FLAG_PRIMARY | IBV_PATH_FLAG_BIDIRECTIONAL };
	struct rdma_conn_param terms = { .retry_count = 7, .rnr_retry_count = 7 };
	struct sockaddr_in own, peer;
	bool finish = false, peer_finishes = false;
	struct rdma_cm_id *listener = NULL;
	char again[4096];

	sprintf(again, "%s.again", getenv("FINISH"));
	CHECK(!getsockname(fd, &own, &(socklen_t){ sizeof(own) }));
	own.sin_port = 0;
	for (uint64_t round = 1; !finish && !peer_finishes; round++, sleep(1)) {
		struct rdma_addrinfo where = { .ai_src_addr = (void *)&own, .ai_flags = is_client ? 0 : RAI_PASSIVE };
		struct rdma_cm_id *id;
		uint64_t theirs = 0;
		struct ibv_mr *mr;
		struct ibv_wc wc;

		if (!is_client && !listener) {
			CHECK(!rdma_listen(listener = endpoint(where), 1));
			printf("listening on port %u\n", ntohs(rdma_get_src_port(listener)));
		}
		exchange(fd, is_client ? (void *)&own : rdma_get_local_addr(listener), &peer, sizeof(peer));
		where.ai_dst_addr = (void *)&peer;
		where.ai_dst_len = sizeof(peer);
		where.ai_route = &nowhere;
		where.ai_route_len = access(again, F_OK) ? 0 : sizeof(nowhere);
		CHECK(is_client ? !rdma_connect(id = endpoint(where), &terms) :
				  !rdma_get_request(listener, &id) && !rdma_accept(id, &terms));
		CHECK(same_host(rdma_get_local_addr(id), &own) && same_host(rdma_get_peer_addr(id), &peer));
		CHECK(is_client ? rdma_get_dst_port(id) == peer.sin_port :
				  rdma_get_src_port(id) == rdma_get_src_port(listener));
		CHECK((mr = rdma_reg_msgs(id, &theirs, sizeof(theirs))) && !rdma_post_recv(id, NULL, &theirs, sizeof(theirs), mr));
		CHECK(!rdma_post_send(id, NULL, &round, sizeof(round), NULL, IBV_SEND_INLINE));
		CHECK(rdma_get_send_comp(id, &wc) == 1 && !wc.status && rdma_get_recv_comp(id, &wc) == 1 && theirs == round);
		finish = report(name, round);
		exchange(fd, &finish, &peer_finishes, 1);
		CHECK(!rdma_dereg_mr(mr));
		rdma_destroy_ep(id);
		if (listener && where.ai_route_len && round % 2) {
			rdma_destroy_ep(listener);
			listener = NULL;
		}
	}
	return 0;
}
