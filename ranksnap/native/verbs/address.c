/* Translates the addresses in paths, and in the headers of received datagrams. */
#include <netinet/ip.h>
#include <stdio.h>
#include <unistd.h>

#include "address.h"

/* Over RoCE v2 with IPv4, the last 20 bytes of a datagram's 40 are an IP header. */
#define IPV4_AT (sizeof(struct ibv_grh) - sizeof(struct iphdr))

const struct adapter *peer_adapter(const struct ibv_ah_attr *attr)
{
	const struct address *address = attr->is_global ? ids_by_gid(&attr->grh.dgid, false) : NULL;

	address = address ?: ids_by_lid(attr->dlid, false);
	return address ? address->adapter : &unlisted_adapter;
}

int address_to_real(const struct context *context, struct ibv_ah_attr *attr, uint8_t port)
{
	const struct address *address = ids_by_lid(attr->dlid, false);
	int index;

	if (address)
		attr->dlid = lid_of(&address->real);
	if (!attr->is_global)
		return 0;
	convert_gid(&attr->grh.dgid, false);
	index = real_gid_index(context->device, attr->port_num ?: port, attr->grh.sgid_index);
	attr->grh.sgid_index = index;
	return index == NO_INDEX ? EADDRNOTAVAIL : 0;
}

void address_to_virtual(const struct device *device, struct ibv_ah_attr *attr)
{
	const struct address *address = ids_by_lid(attr->dlid, true);

	if (address)
		attr->dlid = lid_of(&address->virtual);
	if (!attr->is_global)
		return;
	convert_gid(&attr->grh.dgid, true);
	attr->grh.sgid_index = virtual_gid_index(device, attr->port_num, attr->grh.sgid_index);
}

static uint16_t checksum(const struct iphdr *header)
{
	uint16_t words[sizeof(*header) / 2];
	uint32_t sum = 0;

	memcpy(words, header, sizeof(words));
	for (size_t i = 0; i < sizeof(words) / 2; i++)
		sum += words[i];
	sum = (sum & 0xffff) + (sum >> 16);
	return ~(sum + (sum >> 16));
}

const struct address *convert_gid(void *bytes, bool from_real)
{
	union ibv_gid gid; /* the bytes need not be aligned */
	const struct address *address = ids_by_gid(memcpy(&gid, bytes, sizeof(gid)), from_real);

	if (address)
		memcpy(bytes, from_real ? &address->virtual : &address->real, sizeof(gid));
	return address;
}

static const struct address *convert_ipv4(void *ip, bool from_real)
{
	union ibv_gid gid = { .raw = { [10] = 0xff, [11] = 0xff } };
	const struct address *address;

	memcpy(&gid.raw[12], ip, sizeof(in_addr_t));
	address = convert_gid(&gid, from_real);
	memcpy(ip, &gid.raw[12], sizeof(in_addr_t));
	return address;
}

/* Rewrites both addresses of a header, and returns the sender's. */
static const struct address *convert_header(struct ibv_grh *grh, bool from_real)
{
	const struct address *sender;
	struct iphdr ip;

	memcpy(&ip, (char *)grh + IPV4_AT, sizeof(ip));
	/* In front of an IPv4 header there may be anything, even what looks like IPv6. */
	if (ip.version != 4 || ip.ihl != 5 || (be32toh(grh->version_tclass_flow) >> 28 == 6 && checksum(&ip))) {
		convert_gid(&grh->dgid, from_real);
		return convert_gid(&grh->sgid, from_real);
	}
	convert_ipv4(&ip.daddr, from_real);
	sender = convert_ipv4(&ip.saddr, from_real);
	ip.check = 0;
	ip.check = checksum(&ip);
	memcpy((char *)grh + IPV4_AT, &ip, sizeof(ip));
	return sender;
}

/* False if a part lies where the processor must not go: in GPU memory, or in a region that is gone. */
static bool copy_header(const struct context *context, const struct receive_slot *slot, struct ibv_grh *grh, bool back)
{
	size_t done = 0;

	for (int i = 0; i < slot->slot.num_sge && done < sizeof(*grh); i++) {
		const struct map_entry *region = map_find(&context->host_regions, slot->sges[i].lkey);
		const size_t left = sizeof(*grh) - done;
		const size_t length = slot->sges[i].length < left ? slot->sges[i].length : left;
		char *buffer, *part = (char *)grh + done;

		if (!length)
			continue;
		if (!region)
			return false;
		buffer = (char *)(uintptr_t)(slot->sges[i].addr + region->value);
		memcpy(back ? buffer : part, back ? part : buffer, length);
		done += length;
	}
	return true;
}

static void warn_of_unreachable_header(void)
{
	static atomic_bool warned;

	if (!atomic_exchange(&warned, true))
		dprintf(STDERR_FILENO, "ranksnap: a datagram's header is in GPU memory, where its addresses cannot be "
				       "translated after a restore. Receive the first 40 bytes into host memory.\n");
}

void datagram_to_virtual(struct context *context, struct ibv_wc *wc, const struct receive_slot *slot)
{
	const struct address *sender = ids_by_lid(wc->slid, true);
	bool reached = true;

	if (sender)
		wc->slid = lid_of(&sender->virtual);
	if (wc->wc_flags & IBV_WC_GRH) {
		struct ibv_grh grh = { 0 };

		SPIN_LOCKED(&context->host_regions_lock);
		reached = copy_header(context, slot, &grh, false);
		if (reached) {
			sender = convert_header(&grh, true) ?: sender;
			copy_header(context, slot, &grh, true);
		}
	}
	if (sender)
		wc->src_qp = map_translate(&sender->adapter->real_qps, wc->src_qp);
	if (reached || !ids_have_moved())
		return;
	warn_of_unreachable_header();
	if (!sender)
		wc->src_qp |= UNTRANSLATED_QP;
}

int ibv_init_ah_from_wc(struct ibv_context *pub, uint8_t port, struct ibv_wc *wc, struct ibv_grh *grh,
			struct ibv_ah_attr *attr)
{
	struct ibv_grh real_grh = { 0 };
	int result;

	if (!ours(pub))
		return REAL(ibv_init_ah_from_wc)(pub, port, wc, grh, attr);
	GATE();
	if (wc->wc_flags & IBV_WC_GRH) {
		real_grh = *grh;
		convert_header(&real_grh, false);
	}
	result = REAL(ibv_init_ah_from_wc)(to_context(pub)->real, port, wc, grh ? &real_grh : NULL, attr);
	if (!result) {
		address_to_virtual(to_context(pub)->device, attr);
		attr->dlid = wc->slid;
	}
	return result;
}

int ibv_resolve_eth_l2_from_gid(struct ibv_context *pub, struct ibv_ah_attr *attr,
				uint8_t mac[ETHERNET_LL_SIZE], uint16_t *vlan)
{
	struct ibv_ah_attr real = *attr;

	if (!ours(pub))
		return REAL(ibv_resolve_eth_l2_from_gid)(pub, attr, mac, vlan);
	GATE();
	return -address_to_real(to_context(pub), &real, real.port_num) ?:
		       REAL(ibv_resolve_eth_l2_from_gid)(to_context(pub)->real, &real, mac, vlan);
}
