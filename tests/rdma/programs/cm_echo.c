/*
 * cm_echo PORT [HOST]: over rdma_cm's synchronous interface, the client keeps one connection for good,
 * and makes and drops another each round, so the listener must go on accepting. At the end the
 * server must hear of the first one's disconnection.
 */
#include <rdma/rdma_verbs.h>

#include "link.h"

static struct ibv_qp_init_attr sizes(void)
{
	return (struct ibv_qp_init_attr){ .cap = { 1, 1, 1, 1, 8 }, .qp_type = IBV_QPT_RC, .sq_sig_all = 1 };
}

static struct rdma_cm_id *endpoint(struct rdma_addrinfo *address)
{
	struct ibv_qp_init_attr init = sizes();
	struct rdma_cm_id *id;

	CHECK(!rdma_create_ep(&id, address, NULL, &init));
	return id;
}

static struct rdma_cm_id *establish(struct rdma_cm_id *listener, struct rdma_addrinfo *address)
{
	struct rdma_conn_param terms = { .retry_count = 7, .rnr_retry_count = 7 };
	struct rdma_cm_id *id;

	if (listener)
		CHECK(!rdma_get_request(listener, &id) && !rdma_accept(id, &terms));
	else
		CHECK(!rdma_connect(id = endpoint(address), &terms));
	return id;
}

static uint64_t swap(struct rdma_cm_id *id, uint64_t ours)
{
	static uint64_t theirs;
	struct ibv_mr *mr = rdma_reg_msgs(id, &theirs, sizeof(theirs));
	struct ibv_wc wc;

	CHECK(mr && !rdma_post_recv(id, NULL, &theirs, sizeof(theirs), mr));
	CHECK(!rdma_post_send(id, NULL, &ours, sizeof(ours), NULL, IBV_SEND_INLINE));
	CHECK(rdma_get_send_comp(id, &wc) == 1 && wc.status == IBV_WC_SUCCESS);
	CHECK(rdma_get_recv_comp(id, &wc) == 1 && wc.status == IBV_WC_SUCCESS && !rdma_dereg_mr(mr));
	return theirs;
}

/* The server waits to be told, so that a lost disconnection shows. */
static void hang_up(struct rdma_cm_id *id, bool is_server)
{
	struct rdma_cm_event *event;

	if (is_server) {
		CHECK(!rdma_get_cm_event(id->channel, &event) && event->event == RDMA_CM_EVENT_DISCONNECTED);
		rdma_ack_cm_event(event);
	} else {
		CHECK(!rdma_disconnect(id));
	}
	rdma_destroy_ep(id);
}

int main(int argc, char **argv)
{
	const bool is_server = argc < 3;
	const char *name = is_server ? "cm_echo server" : "cm_echo client";
	struct rdma_addrinfo hints = { .ai_flags = is_server ? RAI_PASSIVE : 0, .ai_port_space = RDMA_PS_TCP }, *address;
	struct rdma_cm_id *listener = NULL, *kept;
	bool finish = false, peer_finishes = false;
	uint64_t round = 0;
	int fd;

	CHECK(!rdma_getaddrinfo(is_server ? "0.0.0.0" : argv[2], argv[1], &hints, &address));
	CHECK(!is_server || !rdma_listen(listener = endpoint(address), 4));
	fd = side_channel(argv[2], argv[1]);
	kept = establish(listener, address);
	while (!finish && !peer_finishes) {
		struct rdma_cm_id *fresh = establish(listener, address);

		round++;
		CHECK(swap(fresh, round) == round && swap(kept, ~round) == ~round);
		finish = report(name, round);
		exchange(fd, &finish, &peer_finishes, 1);
		hang_up(fresh, is_server);
		usleep(500000);
	}
	hang_up(kept, is_server);
	printf("%s checked %lu\n", name, round);
	return 0;
}
