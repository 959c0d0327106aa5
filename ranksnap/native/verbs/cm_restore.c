/*
 * rdma_cm ids over a checkpoint. Their queue pairs are reconnected like any others. The connection
 * itself is made again too, on a port of its own, because it is what tells one end that the other
 * has disconnected or died.
 */
#include <limits.h>
#include <stdio.h>
#include <unistd.h>

#include "cm.h"
#include "cm_id.h"

#define MEND_MS 90000

static unsigned port_of(const struct sockaddr_in6 *address)
{
	return ntohs(address->sin6_port); /* where sockaddr_in has it too */
}

void cm_survey(struct control_text *answer)
{
	FOR_EACH_CM_CHANNEL(channel)
		if (channel->events.source >= 0)
			control_printf(answer, "fd %d\n", channel->events.source);
	FOR_EACH_CM_ID(id)
		if (id->source.sin6_family == AF_IB) {
			control_printf(answer, "problem uses rdma_cm with an AF_IB address, which cannot be carried. "
					       "Use IP addresses.\n");
			break;
		}
}

bool cm_is_quiet(struct control_text *why)
{
	FOR_EACH_CM_CHANNEL(channel)
		cm_collect(channel);
	FOR_EACH_CM_ID(id)
		if (id->resolving || id->state == CM_CONNECTING) {
			control_printf(why, "an rdma_cm connection with port %u is still being set up",
				       port_of(id->passive ? &id->source : &id->destination));
			return false;
		}
	return true;
}

bool cm_is_used(void)
{
	return !list_empty(cm_channels());
}

bool cm_is_dead(void)
{
	FOR_EACH_CM_CHANNEL(channel)
		if (is_placeholder(channel->events.source))
			return true;
	FOR_EACH_CM_ID(id)
		if (id->repair != CM_WHOLE)
			return true;
	return false;
}

static int bind_to(struct cm_id *id, struct sockaddr_in6 address)
{
	return CM_CALL(id->channel, BIND_IP, rdma_ucm_bind_ip, 0, .addr = address, .id = id->real);
}

static int start_listening(struct cm_id *id, int backlog)
{
	return CM_CALL(id->channel, LISTEN, rdma_ucm_listen, 0, .id = id->real, .backlog = backlog);
}

static bool has_chosen_port(const struct cm_id *id)
{
	return (id->state == CM_BOUND || id->state == CM_LISTENING) && !id->numbered;
}

/* On every address, since the node's are not yet known. The kernel chooses if `wanted` is 0 or in use. */
static int take_port(struct cm_id *id, in_port_t wanted, uint16_t *taken)
{
	struct rdma_ucm_query_route_resp route;
	int error = bind_to(id, (struct sockaddr_in6){ .sin6_family = id->source.sin6_family, .sin6_port = wanted });

	if (wanted && (error == EADDRINUSE || error == EADDRNOTAVAIL)) /* the second is for every address */
		return take_port(id, 0, taken);
	error = error ?: cm_query_real(id, &route);
	if (!error)
		*taken = port_of(&route.src_addr);
	return error;
}

static int create(struct cm_id *id)
{
	int error = cm_create_real(id);

	for (uint32_t name = 0; name < CM_OPTIONS && !error; name++)
		if (id->options[name].size)
			error = CM_CALL(id->channel, SET_OPTION, rdma_ucm_set_option, 0, .id = id->real,
					.optval = (uintptr_t)&id->options[name].value, .level = RDMA_OPTION_ID,
					.optname = name, .optlen = id->options[name].size);
	return error;
}

static int remake(struct cm_id *id)
{
	int error = create(id);

	if (!error && id->state == CM_CONNECTED && id->passive)
		error = take_port(id, 0, &id->rendezvous_port) ?: start_listening(id, 1);
	else if (!error && has_chosen_port(id))
		error = take_port(id, id->source.sin6_port, &id->real_port);
	if (error)
		cm_destroy_real(id);
	return error;
}

static bool went_well(int error, const struct cm_id *id, struct control_text *why)
{
	if (error)
		control_printf(why, "cannot restore its rdma_cm id on port %u: %s", port_of(&id->source),
			       strerror(error));
	return !error;
}

/* A replica may be beside its original, so none of its ports is sure to be free. */
static bool is_replica(void)
{
	char path[PATH_MAX];

	snprintf(path, sizeof(path), "%s/replica.json", control_folder() ?: "");
	return !access(path, F_OK);
}

bool cm_rebuild(struct control_text *why)
{
	const bool ports_may_change = is_replica();

	FOR_EACH_CM_ID(id)
		if (is_placeholder(id->channel->events.source)) {
			id->real = NO_ID;
			id->repair = CM_REMADE;
			id->numbered &= !ports_may_change;
		}
	FOR_EACH_CM_CHANNEL(channel) {
		const int source = channel->events.source;
		int error;

		if (!is_placeholder(source))
			continue;
		mailbox_detach(&channel->events);
		close(source);
		error = cm_open_real(channel);
		if (error) {
			control_printf(why, "cannot open /dev/infiniband/rdma_cm: %s", strerror(error));
			return false;
		}
	}
	FOR_EACH_CM_ID(id)
		if (id->real == NO_ID && !went_well(remake(id), id, why))
			return false;
	return true;
}

/* The end that will call has no port, and is listed so that the other knows to wait for it. */
void cm_report(struct control_text *answer)
{
	FOR_EACH_CM_ID(id) {
		if (id->repair != CM_WHOLE && id->state == CM_CONNECTED && id->device)
			control_printf(answer, "rendezvous %s %u %u\n", id->device->pub.name, id->qp_number,
				       id->rendezvous_port);
		if (has_chosen_port(id) && id->real_port && id->real_port != port_of(&id->source))
			for (const struct alias *alias = aliases(); alias; alias = alias->next)
				control_printf(answer, "rendezvous %s %u %u\n", alias->name,
					       CM_PORT_KEY(id, port_of(&id->source)), CM_PORT_KEY(id, id->real_port));
	}
}

static const struct map_entry *peer_rendezvous(const struct cm_id *id)
{
	const struct address *peer = ids_by_gid(&id->peer_gid, false);

	return peer ? map_find(&peer->adapter->rendezvous, id->peer_qp_number) : NULL;
}

static int end_connection(struct cm_id *id)
{
	id->state = CM_CLOSED;
	cm_post(id, &(struct rdma_ucm_event_resp){ .event = CM_DISCONNECTED });
	cm_destroy_real(id); /* it may be listening */
	return cm_create_real(id);
}

static int resolve(struct cm_id *id, struct sockaddr_in6 source, struct sockaddr_in6 destination)
{
	source.sin6_port = 0; /* the old one may be taken here, and nobody calls it */
	id->repair = CM_MENDING;
	return CM_CALL(id->channel, RESOLVE_IP, rdma_ucm_resolve_ip, 0, .src_addr = source, .dst_addr = destination,
		       .id = id->real, .timeout_ms = RESOLVE_MS);
}

/* An id is bound only once, so the one that has held the port makes way. */
static int bind_again(struct cm_id *id, struct sockaddr_in6 source)
{
	if (!has_chosen_port(id))
		return bind_to(id, source);
	cm_destroy_real(id);
	source.sin6_port = htons(id->real_port);
	return create(id) ?: bind_to(id, source);
}

static int start_mending(struct cm_id *id)
{
	struct sockaddr_in6 source = id->source, destination = id->destination;
	const struct map_entry *rendezvous = peer_rendezvous(id);

	cm_convert_address(id, &source, false);
	cm_convert_address(id, &destination, false);
	id->repair = CM_WHOLE;
	switch (id->state) {
	case CM_BOUND:
		return bind_again(id, source);
	case CM_LISTENING:
		return bind_again(id, source) ?: start_listening(id, id->backlog);
	case CM_HAS_ADDRESS:
	case CM_HAS_ROUTE:
		return resolve(id, source, destination);
	case CM_CONNECTED:
		if (!rendezvous)
			return end_connection(id); /* the other end has gone, or was never in the job */
		id->repair = CM_MENDING;
		destination.sin6_port = htons(rendezvous->value);
		return id->passive ? 0 : resolve(id, source, destination);
	case CM_DISCONNECTING:
		return end_connection(id);
	default:
		return 0;
	}
}

static struct cm_id *first_unmended(void)
{
	FOR_EACH_CM_CHANNEL(channel)
		cm_collect(channel);
	FOR_EACH_CM_ID(id)
		if (id->repair != CM_WHOLE)
			return id;
	return NULL;
}

bool cm_reconnect(struct control_text *why)
{
	const long long deadline = deadline_in(MEND_MS);

	FOR_EACH_CM_ID(id)
		if (id->repair == CM_REMADE && !went_well(start_mending(id), id, why)) {
			id->repair = CM_BROKEN;
			return false;
		}
	for (struct cm_id *id; (id = first_unmended());)
		if (id->repair == CM_BROKEN || !gate_pause(deadline))
			return went_well(id->repair == CM_BROKEN ? EHOSTUNREACH : ETIMEDOUT, id, why);
	return true;
}
