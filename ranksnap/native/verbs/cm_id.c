/* rdma_cm channels and ids, and the events that move them from state to state. */
#include <unistd.h>

#include "cm.h"
#include "cm_id.h"

/* librdmacm indexes a table of this size by handle. */
#define HANDLES 65536

static struct list channels = LIST_INIT(channels), ids = LIST_INIT(ids);
static struct map by_handle;

const struct list *cm_channels(void)
{
	return &channels;
}

const struct list *cm_ids(void)
{
	return &ids;
}

struct cm_id *cm_id_find(uint32_t handle)
{
	const struct map_entry *entry = map_find(&by_handle, handle);

	return entry ? (struct cm_id *)(uintptr_t)entry->value : NULL;
}

struct cm_id *cm_id_new(struct cm_channel *channel)
{
	static uint32_t next;
	struct cm_id *id = calloc(1, sizeof(*id));

	if (!id)
		return NULL;
	do
		next = (next + 1) % (HANDLES + by_handle.count / HANDLES * 2 * by_handle.count);
	while (cm_id_find(next));
	*id = (struct cm_id){ .channel = channel, .handle = next, .real = NO_ID };
	if (!map_put(&by_handle, id->handle, (uintptr_t)id))
		return discard(id, ENOMEM);
	list_append(&ids, &id->link);
	return id;
}

static struct cm_id *unannounced_request(const struct cm_id *listener)
{
	FOR_EACH_CM_ID(id)
		if (id->listener == listener)
			return id;
	return NULL;
}

void cm_id_destroy(struct cm_id *id)
{
	for (struct cm_id *request; id->state == CM_LISTENING && (request = unannounced_request(id));)
		cm_id_destroy(request);
	cm_destroy_real(id);
	map_remove(&by_handle, id->handle);
	list_remove(&id->link);
	free(id);
}

struct cm_channel *cm_channel_of(int fd)
{
	FOR_EACH_CM_CHANNEL(channel)
		if (channel->events.fd == fd)
			return channel;
	return NULL;
}

int cm_channel_open(void)
{
	struct cm_channel *channel = malloc(sizeof(*channel));
	int error;

	if (!channel)
		return -1;
	GATE();
	error = mailbox_open(&channel->events) ?: cm_open_real(channel);
	if (error) {
		mailbox_close(&channel->events);
		discard(channel, error);
		return -1;
	}
	list_append(&channels, &channel->link);
	return channel->events.fd;
}

static struct cm_id *any_id_of(const struct cm_channel *channel)
{
	FOR_EACH_CM_ID(id)
		if (id->channel == channel)
			return id;
	return NULL;
}

bool cm_channel_close(int fd)
{
	struct cm_channel *channel;

	GATE();
	channel = cm_channel_of(fd);
	if (!channel)
		return false;
	for (struct cm_id *id; (id = any_id_of(channel));)
		cm_id_destroy(id);
	close(channel->events.source);
	mailbox_close(&channel->events);
	list_remove(&channel->link);
	free(channel);
	return true;
}

void cm_id_describe(struct cm_id *id)
{
	struct rdma_ucm_query_route_resp route;

	if (cm_query_real(id, &route))
		return;
	id->device = cm_present_route(id, &route);
	id->source = route.src_addr;
	id->destination = route.dst_addr;
	memcpy(&id->peer_gid, route.ib_route[0].dgid, sizeof(id->peer_gid));
}

/* A connection request counts as its listener's event, and has the new id's handle. */
void cm_post(struct cm_id *id, struct rdma_ucm_event_resp *event)
{
	struct cm_id *owner = event->event == CM_CONNECT_REQUEST ? id->listener : id;

	event->uid = owner->uid;
	event->id = id->handle;
	owner->events_given++;
	mailbox_post(&owner->channel->events, owner, event, sizeof(*event));
}

static struct cm_id *take_request(struct cm_id *listener, struct rdma_ucm_event_resp *event)
{
	struct cm_id *id = must_have(cm_id_new(listener->channel));

	id->real = event->id;
	id->listener = listener;
	id->port_space = listener->port_space;
	id->qp_type = listener->qp_type;
	id->state = CM_CONNECTING;
	id->passive = true;
	cm_id_describe(id);
	id->peer_qp_number = event->param.conn.qp_num = cm_virtual_peer_qp(id, event->param.conn.qp_num);
	return id;
}

static void advance(struct cm_id *id, struct rdma_ucm_event_resp *event)
{
	switch (event->event) {
	case CM_ADDR_RESOLVED:
		cm_id_describe(id);
		__attribute__((fallthrough));
	case CM_ROUTE_RESOLVED:
		id->state = event->event == CM_ADDR_RESOLVED ? CM_HAS_ADDRESS : CM_HAS_ROUTE;
		__attribute__((fallthrough));
	case CM_ADDR_ERROR:
	case CM_ROUTE_ERROR:
		id->resolving = false;
		break;
	case CM_CONNECT_RESPONSE:
		id->peer_qp_number = event->param.conn.qp_num = cm_virtual_peer_qp(id, event->param.conn.qp_num);
		break;
	case CM_ESTABLISHED:
		/* For datagrams this is only the answer to a look-up, and no connection stays. */
		id->state = id->qp_type == IBV_QPT_UD ? CM_CLOSED : CM_CONNECTED;
		if (id->qp_type == IBV_QPT_UD) {
			cm_present_path(id->device, &event->param.ud.ah_attr);
			event->param.ud.qp_num = cm_virtual_peer_qp(id, event->param.ud.qp_num);
		}
		break;
	case CM_CONNECT_ERROR:
	case CM_UNREACHABLE:
	case CM_REJECTED:
	case CM_DISCONNECTED:
		id->state = CM_CLOSED;
		break;
	}
}

static struct rdma_ucm_conn_param terms(const struct cm_id *id)
{
	struct rdma_ucm_conn_param param = {
		.qp_num = cm_real_qp(id, id->qp_number),
		.private_data_len = sizeof(id->qp_number),
		.valid = 1,
	};

	memcpy(param.private_data, &id->qp_number, sizeof(id->qp_number));
	return param;
}

static int answer_call(struct cm_id *id, const struct rdma_ucm_event_resp *event)
{
	struct cm_id stranger = { .channel = id->channel, .real = event->id };

	if (memcmp(event->param.conn.private_data, &id->peer_qp_number, sizeof(id->peer_qp_number))) {
		cm_destroy_real(&stranger);
		return 0;
	}
	cm_destroy_real(id);
	id->real = event->id;
	return CM_CALL(id->channel, ACCEPT, rdma_ucm_accept, 0, .uid = (uintptr_t)id, .conn_param = terms(id),
		       .id = id->real);
}

/* Takes an id one step back to where it was before a restore. */
static void mend(struct cm_id *id, const struct rdma_ucm_event_resp *event)
{
	bool done = false;
	int error = 0;

	switch (event->event) {
	case CM_ADDR_RESOLVED:
		done = id->state == CM_HAS_ADDRESS;
		if (!done)
			error = CM_CALL(id->channel, RESOLVE_ROUTE, rdma_ucm_resolve_route, 0, .id = id->real,
					.timeout_ms = RESOLVE_MS);
		break;
	case CM_ROUTE_RESOLVED:
		done = id->state == CM_HAS_ROUTE;
		if (!done)
			error = CM_CALL(id->channel, CONNECT, rdma_ucm_connect, 0, .conn_param = terms(id),
					.id = id->real);
		break;
	case CM_CONNECT_REQUEST:
		error = answer_call(id, event);
		break;
	case CM_CONNECT_RESPONSE:
		error = CM_CALL(id->channel, ACCEPT, rdma_ucm_accept, 0, .id = id->real);
		__attribute__((fallthrough));
	case CM_ESTABLISHED:
		done = true;
		break;
	default:
		error = EHOSTUNREACH;
	}
	if (error || done)
		id->repair = error ? CM_BROKEN : CM_WHOLE;
}

void cm_collect(struct cm_channel *channel)
{
	struct rdma_ucm_event_resp event = { 0 };

	while (!CM_CALL(channel, GET_EVENT, rdma_ucm_get_event, sizeof(event), .response = (uintptr_t)&event)) {
		struct cm_id *id = (struct cm_id *)(uintptr_t)event.uid;

		if (!id)
			continue;
		if (id->repair != CM_WHOLE) {
			mend(id, &event);
		} else if (event.event == CM_CONNECT_REQUEST) {
			cm_post(take_request(id, &event), &event);
		} else {
			advance(id, &event);
			cm_post(id, &event);
		}
	}
}

void cm_disown(void)
{
	FOR_EACH_CM_CHANNEL(channel)
		mailbox_disown(&channel->events);
	list_init(&channels);
	list_init(&ids);
	map_clear(&by_handle);
	cm_kernel_disown();
}
