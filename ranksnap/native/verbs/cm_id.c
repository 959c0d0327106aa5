/* rdma_cm ids, and the events that move them from state to state. */
#include "cm.h"

/* librdmacm indexes a table of this size by handle. */
#define HANDLES 65536

struct list cm_channels = LIST_INIT(cm_channels), cm_ids = LIST_INIT(cm_ids);
static struct map by_handle;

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
	list_append(&cm_ids, &id->link);
	return id;
}

static struct cm_id *unannounced_request(const struct cm_id *listener)
{
	FOR_EACH(struct cm_id, id, &cm_ids)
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

void cm_id_describe(struct cm_id *id)
{
	struct rdma_ucm_query_route_resp route;

	if (cm_query_real(id, &route))
		return;
	id->device = cm_present_route(&route);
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

void cm_collect(struct cm_channel *channel)
{
	struct rdma_ucm_event_resp event = { 0 };

	while (!CM_CALL(channel, GET_EVENT, rdma_ucm_get_event, sizeof(event), .response = (uintptr_t)&event)) {
		struct cm_id *id = (struct cm_id *)(uintptr_t)event.uid;

		if (!id)
			continue;
		if (id->repair != CM_WHOLE) {
			cm_mend(id, &event);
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
	FOR_EACH(struct cm_channel, channel, &cm_channels)
		mailbox_disown(&channel->events);
	list_init(&cm_channels);
	list_init(&cm_ids);
	map_clear(&by_handle);
	cm_kernel_disown();
}
