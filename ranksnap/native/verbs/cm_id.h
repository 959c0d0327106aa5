/* rdma_cm's channels and ids, for the cm*.c files only. */
#pragma once

#include <netinet/in.h>
#include <rdma/rdma_user_cm.h>

#include "device.h"
#include "gate.h"
#include "mailbox.h"

/* The kernel's numbers for them; librdmacm's header cannot be included beside the kernel's. */
enum cm_event {
	CM_ADDR_RESOLVED,
	CM_ADDR_ERROR,
	CM_ROUTE_RESOLVED,
	CM_ROUTE_ERROR,
	CM_CONNECT_REQUEST,
	CM_CONNECT_RESPONSE,
	CM_CONNECT_ERROR,
	CM_UNREACHABLE,
	CM_REJECTED,
	CM_ESTABLISHED,
	CM_DISCONNECTED,
};

enum cm_state {
	CM_IDLE,
	CM_BOUND,
	CM_LISTENING,
	CM_HAS_ADDRESS,
	CM_HAS_ROUTE,
	CM_CONNECTING,
	CM_CONNECTED,
	CM_DISCONNECTING,
	CM_CLOSED,
};

#define CM_OPTIONS (RDMA_OPTION_ID_ACK_TIMEOUT + 1)
#define NO_ID UINT32_MAX
#define CM_MAX_COMMAND 512
#define RESOLVE_MS 10000

struct cm_channel {
	struct list link;
	struct mailbox events; /* its source is the real file */
};

struct cm_id {
	struct list link;
	struct cm_channel *channel;
	struct cm_id *listener; /* until the application has been told of this connection request */
	uint64_t uid;           /* librdmacm's name for it; the kernel's is our pointer */
	uint32_t handle, real, events_given;
	uint16_t port_space;
	uint8_t qp_type;
	enum cm_state state;
	bool resolving, passive;
	bool numbered; /* its port was asked for, and not left to the kernel */
	int backlog;
	struct {
		uint32_t value, size;
	} options[CM_OPTIONS];

	/* All virtual. */
	struct sockaddr_in6 source, destination;
	union ibv_gid peer_gid;
	struct device *device;
	uint32_t qp_number, peer_qp_number;

	/* After a restore: events belong to the library until the id is back in `state`. */
	enum { CM_WHOLE, CM_REMADE, CM_MENDING, CM_BROKEN } repair;
	uint16_t rendezvous_port, real_port;
};

/* cm_kernel.c. These return 0 or an errno value. */
int cm_open_real(struct cm_channel *channel);
int cm_call(const struct cm_channel *channel, uint32_t command, const void *in, size_t in_size, size_t out_size);
#define CM_CALL(channel, command, type, out_size, ...) \
	cm_call(channel, RDMA_USER_CM_CMD_##command, &(struct type){ __VA_ARGS__ }, sizeof(struct type), out_size)
int cm_create_real(struct cm_id *id);
void cm_destroy_real(struct cm_id *id);
int cm_query_real(const struct cm_id *id, struct rdma_ucm_query_route_resp *route);
void cm_kernel_disown(void);

/* cm_address.c */
/* A port that stands in for another is listed among an adapter's rendezvous, above all queue pair numbers. */
#define CM_PORT_KEY(id, port) (1u << 31 | (id)->port_space << 16 | (port))
void cm_convert_address(const struct cm_id *id, void *address, bool from_real);
struct device *cm_present_route(const struct cm_id *id, struct rdma_ucm_query_route_resp *route);
void cm_present_query(const struct cm_id *id, uint32_t option, void *response, size_t size);
uint32_t cm_real_qp(const struct cm_id *id, uint32_t own_number);
uint32_t cm_virtual_peer_qp(const struct cm_id *id, uint32_t real_number);
void cm_present_path(const struct device *device, struct ib_uverbs_ah_attr *path);

/* cm_id.c */
const struct list *cm_channels(void), *cm_ids(void);
#define FOR_EACH_CM_CHANNEL(item) FOR_EACH(struct cm_channel, item, cm_channels())
#define FOR_EACH_CM_ID(item) FOR_EACH(struct cm_id, item, cm_ids())
struct cm_channel *cm_channel_of(int fd);
/* These two take the gate. */
int cm_channel_open(void);
bool cm_channel_close(int fd);
struct cm_id *cm_id_new(struct cm_channel *channel);
struct cm_id *cm_id_find(uint32_t handle);
void cm_id_destroy(struct cm_id *id);
void cm_id_describe(struct cm_id *id);
void cm_post(struct cm_id *id, struct rdma_ucm_event_resp *event);
void cm_collect(struct cm_channel *channel);
