/* Translates the addresses and devices in rdma_cm's messages. The id table lists IP addresses as GIDs. */
#include "address.h"
#include "cm_id.h"
#include "hosts.h"

/* Where the GID is in a sockaddr_ib, and where the two are in an InfiniBand path record. */
#define SOCKADDR_IB_GID 8
#define PATH_DGID 8
#define PATH_SGID 24

/* The ports of a node are listed for each of its adapters. */
static const struct adapter *adapter_at(const union ibv_gid *ip, bool real)
{
	const struct address *listed = ids_by_gid(ip, real);
	struct in6_addr address;

	memcpy(&address, ip, sizeof(address));
	const bool is_here = IN6_IS_ADDR_V4MAPPED(&address) ?
				     !address.s6_addr32[3] || address.s6_addr[12] == IN_LOOPBACKNET :
				     IN6_IS_ADDR_UNSPECIFIED(&address) || IN6_IS_ADDR_LOOPBACK(&address);

	return listed ? listed->adapter : is_here && aliases() ? ids_adapter(aliases()->adapter) : &unlisted_adapter;
}

/* A port that stands in for another gets one that was given up, so that no two ever come out the same. */
static void convert_port(const struct cm_id *id, const struct adapter *adapter, in_port_t *port, bool from_real)
{
	const struct map *there = from_real ? &adapter->real_rendezvous : &adapter->rendezvous;
	const struct map *back = from_real ? &adapter->rendezvous : &adapter->real_rendezvous;
	uint32_t key = CM_PORT_KEY(id, ntohs(*port));
	const struct map_entry *entry = map_find(there, key);

	if (entry)
		key = entry->value;
	else
		for (size_t left = back->count; left && (entry = map_find(back, key)); left--)
			key = entry->value;
	*port = htons((uint16_t)key);
}

/* A device's own addresses come first, since they must lead to the device that stands in for it. */
static void convert_ip(const struct cm_id *id, void *bytes, size_t size, in_port_t *port, bool from_real)
{
	union ibv_gid ip = { .raw = { [10] = 0xff, [11] = 0xff } };

	memcpy(ip.raw + sizeof(ip) - size, bytes, size);
	convert_port(id, adapter_at(&ip, from_real), port, from_real);
	if (!convert_gid(&ip, from_real))
		hosts_convert(&ip, from_real);
	memcpy(bytes, ip.raw + sizeof(ip) - size, size);
}

void cm_convert_address(const struct cm_id *id, void *address, bool from_real)
{
	union {
		struct sockaddr_in four;
		struct sockaddr_in6 six;
	} *ip = address;

	if (ip->six.sin6_family == AF_INET6)
		convert_ip(id, &ip->six.sin6_addr, sizeof(struct in6_addr), &ip->six.sin6_port, from_real);
	else if (ip->six.sin6_family == AF_INET)
		convert_ip(id, &ip->four.sin_addr, sizeof(struct in_addr), &ip->four.sin_port, from_real);
	else if (ip->six.sin6_family == AF_IB)
		convert_gid((char *)address + SOCKADDR_IB_GID, from_real);
}

struct device *cm_present_route(const struct cm_id *id, struct rdma_ucm_query_route_resp *route)
{
	cm_convert_address(id, &route->src_addr, true);
	cm_convert_address(id, &route->dst_addr, true);
	for (int i = 0; i < 2; i++) {
		convert_gid(route->ib_route[i].sgid, true);
		convert_gid(route->ib_route[i].dgid, true);
	}
	return device_present(&route->node_guid, &route->ibdev_index);
}

void cm_present_query(const struct cm_id *id, uint32_t option, void *response, size_t size)
{
	struct rdma_ucm_query_addr_resp *addresses = response;
	struct rdma_ucm_query_path_resp *paths = response;

	if (option == RDMA_USER_CM_QUERY_ADDR || option == RDMA_USER_CM_QUERY_GID) {
		cm_convert_address(id, &addresses->src_addr, true);
		cm_convert_address(id, &addresses->dst_addr, true);
		device_present(&addresses->node_guid, size >= sizeof(*addresses) ? &addresses->ibdev_index : NULL);
	} else if (option == RDMA_USER_CM_QUERY_PATH) {
		const size_t room = (size - sizeof(*paths)) / sizeof(*paths->path_data);

		for (size_t i = 0; i < paths->num_paths && i < room; i++) {
			convert_gid((char *)paths->path_data[i].path_rec + PATH_DGID, true);
			convert_gid((char *)paths->path_data[i].path_rec + PATH_SGID, true);
		}
	}
}

void cm_present_path(const struct device *device, struct ib_uverbs_ah_attr *path)
{
	struct ibv_ah_attr attr = {
		.grh.sgid_index = path->grh.sgid_index,
		.dlid = path->dlid,
		.is_global = path->is_global,
		.port_num = path->port_num,
	};

	if (!device)
		return;
	memcpy(&attr.grh.dgid, path->grh.dgid, sizeof(attr.grh.dgid));
	address_to_virtual(device, &attr);
	memcpy(path->grh.dgid, &attr.grh.dgid, sizeof(attr.grh.dgid));
	path->grh.sgid_index = attr.grh.sgid_index;
	path->dlid = attr.dlid;
}

/* Real numbers go on the wire: the kernel refuses as stale one that it has lately seen from that card. */
uint32_t cm_real_qp(const struct cm_id *id, uint32_t own_number)
{
	const struct alias *alias = id->device ? device_alias(id->device) : NULL;

	return alias ? map_translate(&ids_adapter(alias->adapter)->qps, own_number) : own_number;
}

uint32_t cm_virtual_peer_qp(const struct cm_id *id, uint32_t real_number)
{
	const struct address *peer = ids_by_gid(&id->peer_gid, false);

	return peer ? map_translate(&peer->adapter->real_qps, real_number) : real_number;
}
