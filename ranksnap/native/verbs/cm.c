/* Takes librdmacm's system calls on the rdma_cm device, and carries out its commands. */
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cm.h"
#include "cm_id.h"
#include "loaded.h"

union command {
	struct rdma_ucm_create_id create_id;
	struct rdma_ucm_bind_ip bind_ip;
	struct rdma_ucm_bind bind;
	struct rdma_ucm_resolve_ip resolve_ip;
	struct rdma_ucm_resolve_addr resolve_addr;
	struct rdma_ucm_query query;
	struct rdma_ucm_connect connect;
	struct rdma_ucm_listen listen;
	struct rdma_ucm_accept accept;
	struct rdma_ucm_set_option set_option;
	uint64_t response; /* the first field of the commands that have one, but for create_id */
	char bytes[CM_MAX_COMMAND];
};

/* Where a command names its id. NULL for one that is not carried: multicast, and any that is new. */
static uint32_t *handle_in(uint32_t kind, union command *command)
{
#define HANDLE(KIND, type) \
	case RDMA_USER_CM_CMD_##KIND: return &((struct rdma_ucm_##type *)command)->id
	switch (kind) {
	HANDLE(DESTROY_ID, destroy_id);
	HANDLE(BIND_IP, bind_ip);
	HANDLE(BIND, bind);
	HANDLE(RESOLVE_IP, resolve_ip);
	HANDLE(RESOLVE_ADDR, resolve_addr);
	HANDLE(RESOLVE_ROUTE, resolve_route);
	HANDLE(QUERY_ROUTE, query);
	HANDLE(QUERY, query);
	HANDLE(CONNECT, connect);
	HANDLE(LISTEN, listen);
	HANDLE(ACCEPT, accept);
	HANDLE(REJECT, reject);
	HANDLE(DISCONNECT, disconnect);
	HANDLE(INIT_QP_ATTR, init_qp_attr);
	HANDLE(SET_OPTION, set_option);
	HANDLE(NOTIFY, notify);
	HANDLE(MIGRATE_ID, migrate_id);
	}
	return NULL;
}

static int create_id(struct cm_channel *channel, const struct rdma_ucm_create_id *command)
{
	struct cm_id *id = cm_id_new(channel);
	int error;

	if (!id)
		return ENOMEM;
	id->uid = command->uid;
	id->port_space = command->ps;
	id->qp_type = command->ps == RDMA_PS_TCP ? IBV_QPT_RC :
		      command->ps == RDMA_PS_IB  ? command->qp_type : IBV_QPT_UD;
	*(uint32_t *)(uintptr_t)command->response = id->handle;
	error = cm_create_real(id);
	if (error)
		cm_id_destroy(id);
	return error;
}

static int get_event(struct cm_channel *channel, void *response, size_t size)
{
	struct rdma_ucm_event_resp event;

	while (cm_collect(channel), !mailbox_take(&channel->events, &event))
		if (!mailbox_wait(&channel->events))
			return errno;
	if (event.event == CM_CONNECT_REQUEST)
		cm_id_find(event.id)->listener = NULL;
	memcpy(response, &event, size < sizeof(event) ? size : sizeof(event));
	return 0;
}

/* Both of these answer with the number of events that librdmacm must see acknowledged. */
static int destroy_id(struct cm_id *id, uint32_t *events_read)
{
	*events_read = id->events_given - mailbox_discard(&id->channel->events, id);
	cm_id_destroy(id);
	return 0;
}

static int migrate_id(struct cm_id *id, struct cm_channel *to, uint32_t *events_read)
{
	struct rdma_ucm_migrate_resp moved;
	const int error = CM_CALL(to, MIGRATE_ID, rdma_ucm_migrate_id, sizeof(moved), .response = (uintptr_t)&moved,
				  .id = id->real, .fd = id->channel->events.source);

	if (error)
		return error;
	*events_read = id->events_given - mailbox_forward(&id->channel->events, id, &to->events);
	id->channel = to;
	return 0;
}

static void bind_to_real(struct cm_id *id, void *address)
{
	if (id->state == CM_IDLE)
		id->numbered = ((struct sockaddr_in6 *)address)->sin6_port;
	cm_convert_address(id, address, false);
}

static void to_real(struct cm_id *id, uint32_t kind, union command *command)
{
	switch (kind) {
	case RDMA_USER_CM_CMD_BIND_IP:
		return bind_to_real(id, &command->bind_ip.addr);
	case RDMA_USER_CM_CMD_BIND:
		return bind_to_real(id, &command->bind.addr);
	case RDMA_USER_CM_CMD_RESOLVE_IP:
		cm_convert_address(id, &command->resolve_ip.src_addr, false);
		return cm_convert_address(id, &command->resolve_ip.dst_addr, false);
	case RDMA_USER_CM_CMD_RESOLVE_ADDR:
		cm_convert_address(id, &command->resolve_addr.src_addr, false);
		return cm_convert_address(id, &command->resolve_addr.dst_addr, false);
	case RDMA_USER_CM_CMD_CONNECT:
		id->qp_number = command->connect.conn_param.qp_num;
		command->connect.conn_param.qp_num = cm_real_qp(id, id->qp_number);
		return;
	case RDMA_USER_CM_CMD_ACCEPT:
		if (command->accept.conn_param.valid) {
			id->qp_number = command->accept.conn_param.qp_num;
			command->accept.conn_param.qp_num = cm_real_qp(id, id->qp_number);
			id->uid = command->accept.uid;
			command->accept.uid = (uintptr_t)id;
		}
	}
}

/* Records what a command that succeeded has done, and makes its answer virtual. */
static void note(struct cm_id *id, uint32_t kind, const union command *command, size_t out_size)
{
	const struct rdma_ucm_set_option *option = &command->set_option;
	void *response = (void *)(uintptr_t)command->response;
	struct rdma_ucm_query_route_resp route = { .ibdev_index = UINT32_MAX };
	struct ib_uverbs_qp_attr *attr = response;

	switch (kind) {
	case RDMA_USER_CM_CMD_LISTEN:
		id->backlog = command->listen.backlog;
		__attribute__((fallthrough));
	case RDMA_USER_CM_CMD_BIND_IP:
	case RDMA_USER_CM_CMD_BIND:
		id->state = kind == RDMA_USER_CM_CMD_LISTEN ? CM_LISTENING : CM_BOUND;
		return cm_id_describe(id);
	case RDMA_USER_CM_CMD_RESOLVE_IP:
	case RDMA_USER_CM_CMD_RESOLVE_ADDR:
	case RDMA_USER_CM_CMD_RESOLVE_ROUTE:
		id->resolving = true;
		return;
	case RDMA_USER_CM_CMD_CONNECT:
		id->state = CM_CONNECTING;
		return;
	case RDMA_USER_CM_CMD_ACCEPT:
		if (id->state == CM_CONNECTING && (!id->passive || id->qp_type == IBV_QPT_UD))
			id->state = id->passive ? CM_CLOSED : CM_CONNECTED;
		return;
	case RDMA_USER_CM_CMD_REJECT:
		id->state = CM_CLOSED;
		return;
	case RDMA_USER_CM_CMD_DISCONNECT:
		if (id->state != CM_CLOSED)
			id->state = CM_DISCONNECTING;
		return;
	case RDMA_USER_CM_CMD_SET_OPTION:
		if (option->level == RDMA_OPTION_IB) {
			id->resolving = true;
		} else if (option->optname < CM_OPTIONS && option->optlen <= sizeof(uint32_t)) {
			id->options[option->optname].size = option->optlen;
			memcpy(&id->options[option->optname].value, (void *)(uintptr_t)option->optval, option->optlen);
		}
		return;
	case RDMA_USER_CM_CMD_QUERY_ROUTE:
		out_size = out_size < sizeof(route) ? out_size : sizeof(route);
		cm_present_route(id, memcpy(&route, response, out_size));
		memcpy(response, &route, out_size);
		return;
	case RDMA_USER_CM_CMD_QUERY:
		return cm_present_query(id, command->query.option, response, out_size);
	case RDMA_USER_CM_CMD_INIT_QP_ATTR:
		attr->dest_qp_num = cm_virtual_peer_qp(id, attr->dest_qp_num);
		if (id->device && attr->qp_attr_mask & IBV_QP_PKEY_INDEX)
			attr->pkey_index = virtual_pkey_index(id->device, attr->port_num, attr->pkey_index);
		return cm_present_path(id->device, &attr->ah_attr);
	}
}

/* A path that the process brings was looked up by an old address, as ibacm's is. The kernel finds today's. */
static int resolve_route_instead(struct cm_id *id)
{
	const int error = CM_CALL(id->channel, RESOLVE_ROUTE, rdma_ucm_resolve_route, 0, .id = id->real,
				  .timeout_ms = RESOLVE_MS);

	id->resolving |= !error;
	return error;
}

static int carry_out(struct cm_channel *channel, const struct rdma_ucm_cmd_hdr *header, union command *command)
{
	void *response = (void *)(uintptr_t)command->response;
	uint32_t *handle = handle_in(header->cmd, command);
	struct cm_id *id;
	int error;

	if (header->cmd == RDMA_USER_CM_CMD_CREATE_ID)
		return create_id(channel, &command->create_id);
	if (header->cmd == RDMA_USER_CM_CMD_GET_EVENT)
		return get_event(channel, response, header->out);
	if (!handle)
		return EOPNOTSUPP;
	/* A handshake that began now could reach a peer that has already been sealed. */
	while (header->cmd == RDMA_USER_CM_CMD_CONNECT && phase != RUNNING)
		gate_wait();
	id = cm_id_find(*handle);
	if (!id)
		return ENOENT;
	if (header->cmd == RDMA_USER_CM_CMD_DESTROY_ID)
		return destroy_id(id, response);
	if (header->cmd == RDMA_USER_CM_CMD_MIGRATE_ID)
		return migrate_id(id, channel, response);
	if (header->cmd == RDMA_USER_CM_CMD_SET_OPTION && command->set_option.level == RDMA_OPTION_IB && ids_have_moved())
		return resolve_route_instead(id);
	*handle = id->real;
	to_real(id, header->cmd, command);
	error = cm_call(id->channel, header->cmd, command, header->in, header->out);
	if (!error)
		note(id, header->cmd, command, header->out);
	/* A connection that ended before a restore was not made again, so the kernel knows of none. */
	return header->cmd == RDMA_USER_CM_CMD_DISCONNECT && id->state == CM_CLOSED ? 0 : error;
}

static ssize_t cm_write(int fd, const void *message, size_t size)
{
	struct rdma_ucm_cmd_hdr header = { 0 };
	union command command = { .bytes = "" };
	struct cm_channel *channel;
	int error = EINVAL;

	gate_enter();
	channel = cm_channel_of(fd);
	if (channel && size >= sizeof(header) && size <= sizeof(header) + sizeof(command)) {
		memcpy(&header, message, sizeof(header));
		header.in = size - sizeof(header);
		memcpy(&command, (const char *)message + sizeof(header), header.in);
		error = carry_out(channel, &header, &command);
	}
	gate_leave();
	if (!channel)
		return write(fd, message, size);
	if (error)
		errno = error;
	return error ? -1 : (ssize_t)size;
}

static int cm_open(const char *path, int flags, mode_t mode)
{
	return strcmp(path, "/dev/infiniband/rdma_cm") ? open(path, flags, mode) : cm_channel_open();
}

/* librdmacm checks that what it opened is the device. */
static int cm_fstat(int fd, struct stat *file)
{
	const struct cm_channel *channel;

	GATE();
	channel = cm_channel_of(fd);
	return fstat(channel ? channel->events.source : fd, file);
}

static int cm_old_fstat(int version, int fd, struct stat *file)
{
	(void)version;
	return cm_fstat(fd, file);
}

static int cm_close(int fd)
{
	return cm_channel_close(fd) ? 0 : close(fd);
}

/* librdmacm lists the devices before it opens anything, however it was loaded. */
void cm_install(void)
{
	static const struct {
		const char *name;
		void *function;
	} calls[] = {
		{ "write", cm_write },        { "close", cm_close },
		{ "fstat", cm_fstat },        { "fstat64", cm_fstat },
		{ "__fxstat", cm_old_fstat }, { "__fxstat64", cm_old_fstat },
		{ "open", cm_open },          { "open64", cm_open },
	};

	for (size_t i = 0; i < sizeof(calls) / sizeof(*calls); i++)
		swap_import("librdmacm.so.1", calls[i].name, calls[i].function);
}
