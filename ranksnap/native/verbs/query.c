/* What a device says of itself: the job's own addresses, and only features that can be carried. */
#include "slot.h"

#define ABSENT_CAPABILITIES                                                                        \
	(IBV_DEVICE_MEM_WINDOW | IBV_DEVICE_MEM_WINDOW_TYPE_2A | IBV_DEVICE_MEM_WINDOW_TYPE_2B |   \
	 IBV_DEVICE_XRC | IBV_DEVICE_MANAGED_FLOW_STEERING | IBV_DEVICE_AUTO_PATH_MIG |            \
	 IBV_DEVICE_SRQ_RESIZE)

static void present_device(const struct context *context, struct ibv_device_attr *attr)
{
	attr->node_guid = context->device->guid;
	attr->device_cap_flags &= ~ABSENT_CAPABILITIES;
	attr->max_mw = 0;
	if (attr->max_sge > MAX_SGE)
		attr->max_sge = MAX_SGE;
}

int ibv_query_device(struct ibv_context *pub, struct ibv_device_attr *attr)
{
	int error;

	if (!ours(pub))
		return REAL(ibv_query_device)(pub, attr);
	GATE();
	error = REAL(ibv_query_device)(to_context(pub)->real, attr);
	if (!error)
		present_device(to_context(pub), attr);
	return error;
}

/* Fields newer than our header read as zero, which means absent. */
static void copy_out(void *to, size_t size, const void *from, size_t known)
{
	memset(to, 0, size);
	memcpy(to, from, size < known ? size : known);
}

static int query_device_ex(struct ibv_context *pub, const struct ibv_query_device_ex_input *input,
			   struct ibv_device_attr_ex *result, size_t size)
{
	struct ibv_device_attr_ex real, attr = { 0 };
	int error;

	GATE();
	error = ibv_query_device_ex(to_context(pub)->real, input, &real);
	if (error)
		return error;
	attr.orig_attr = real.orig_attr;
	attr.odp_caps = real.odp_caps;
	attr.device_cap_flags_ex = real.device_cap_flags_ex & ~(uint64_t)ABSENT_CAPABILITIES;
	attr.cq_mod_caps = real.cq_mod_caps;
	attr.pci_atomic_caps = real.pci_atomic_caps;
	attr.phys_port_cnt_ex = real.phys_port_cnt_ex;
	present_device(to_context(pub), &attr.orig_attr);
	copy_out(result, size, &attr, sizeof(attr));
	return 0;
}

static int query_port(struct ibv_context *pub, uint8_t port, struct ibv_port_attr *result, size_t size)
{
	struct ibv_port_attr attr = { 0 };
	const struct alias *alias;
	int error;

	GATE();
	error = ___ibv_query_port(to_context(pub)->real, port, &attr);
	if (error)
		return error;
	alias = device_alias(to_context(pub)->device);
	if (alias && alias->lids[port])
		attr.lid = alias->lids[port];
	copy_out(result, size, &attr, sizeof(attr));
	return 0;
}

/* The exported form fills only the fields that the structure had at first. */
int ibv_query_port(struct ibv_context *pub, uint8_t port, struct _compat_ibv_port_attr *attr)
{
	if (!ours(pub))
		return REAL(ibv_query_port)(pub, port, attr);
	return query_port(pub, port, (struct ibv_port_attr *)attr, offsetof(struct ibv_port_attr, port_cap_flags2));
}

void queries_install(struct verbs_context *pub)
{
	pub->query_device_ex = query_device_ex;
	pub->query_port = query_port;
	pub->context.ops._compat_query_device = ibv_query_device;
	pub->context.ops._compat_query_port = ibv_query_port;
}

/* The GID that the job knows at an index; zero where it knows none, or this node has none for it. */
static void present_gid(const struct context *context, uint8_t port, int index, union ibv_gid *gid)
{
	const struct alias *alias = device_alias(context->device);
	const struct local_slot *known = alias ? slot_at(&alias->gids, port, index, false) : NULL;

	if (alias)
		*gid = known && known->real_index != NO_INDEX ? known->value : (union ibv_gid){ 0 };
}

int ibv_query_gid(struct ibv_context *pub, uint8_t port, int index, union ibv_gid *gid)
{
	int result;

	if (!ours(pub))
		return REAL(ibv_query_gid)(pub, port, index, gid);
	GATE();
	result = REAL(ibv_query_gid)(to_context(pub)->real, port, index, gid);
	if (!result)
		present_gid(to_context(pub), port, index, gid);
	return result;
}

int ibv_query_gid_type(struct ibv_context *pub, uint8_t port, unsigned int index, int *type)
{
	int real_index;

	if (!ours(pub))
		return REAL(ibv_query_gid_type)(pub, port, index, type);
	GATE();
	real_index = real_gid_index(to_context(pub)->device, port, index);
	return REAL(ibv_query_gid_type)(to_context(pub)->real, port,
					real_index == NO_INDEX ? index : (unsigned)real_index, type);
}

int _ibv_query_gid_ex(struct ibv_context *pub, uint32_t port, uint32_t index, struct ibv_gid_entry *entry,
		      uint32_t flags, size_t size)
{
	int real_index, error;

	if (!ours(pub))
		return REAL(_ibv_query_gid_ex)(pub, port, index, entry, flags, size);
	GATE();
	real_index = real_gid_index(to_context(pub)->device, port, index);
	if (real_index == NO_INDEX)
		return REAL(_ibv_query_gid_ex)(to_context(pub)->real, port, index, entry, flags, size) ?: ENODATA;
	error = REAL(_ibv_query_gid_ex)(to_context(pub)->real, port, real_index, entry, flags, size);
	if (!error) {
		entry->gid_index = index;
		present_gid(to_context(pub), port, index, &entry->gid);
	}
	return error;
}

ssize_t _ibv_query_gid_table(struct ibv_context *pub, struct ibv_gid_entry *entries, size_t room,
			     uint32_t flags, size_t size)
{
	ssize_t count, kept = 0;

	if (!ours(pub))
		return REAL(_ibv_query_gid_table)(pub, entries, room, flags, size);
	GATE();
	count = REAL(_ibv_query_gid_table)(to_context(pub)->real, entries, room, flags, size);
	for (ssize_t i = 0; i < count; i++) {
		struct ibv_gid_entry *entry = (void *)((char *)entries + i * size);
		int index = virtual_gid_index(to_context(pub)->device, entry->port_num, entry->gid_index);

		if (index == NO_INDEX)
			continue;
		entry->gid_index = index;
		present_gid(to_context(pub), entry->port_num, index, &entry->gid);
		memmove((char *)entries + kept++ * size, entry, size);
	}
	return count < 0 ? count : kept;
}

/* As with GIDs, one that this node lacks reads as zero. */
int ibv_query_pkey(struct ibv_context *pub, uint8_t port, int index, __be16 *pkey)
{
	const struct slots *table;
	const struct local_slot *known;

	if (!ours(pub))
		return REAL(ibv_query_pkey)(pub, port, index, pkey);
	GATE();
	if (!(table = device_pkeys(to_context(pub)->device)))
		return REAL(ibv_query_pkey)(to_context(pub)->real, port, index, pkey);
	known = slot_at(table, port, index, false);
	if (!known && REAL(ibv_query_pkey)(to_context(pub)->real, port, index, pkey))
		return -1; /* beyond the table's end */
	*pkey = known && known->real_index != NO_INDEX ? htobe16(lid_of(&known->value)) : 0;
	return 0;
}

int ibv_get_pkey_index(struct ibv_context *pub, uint8_t port, __be16 pkey)
{
	const struct slots *table;

	if (!ours(pub))
		return REAL(ibv_get_pkey_index)(pub, port, pkey);
	GATE();
	if (!(table = device_pkeys(to_context(pub)->device)))
		return REAL(ibv_get_pkey_index)(to_context(pub)->real, port, pkey);
	for (const struct local_slot *slot = table->entries; slot < table->entries + table->count; slot++)
		if (slot->port == port && lid_of(&slot->value) == be16toh(pkey) && slot->real_index != NO_INDEX)
			return slot->index;
	errno = ENOENT;
	return -1;
}

/* Newer than the header that this may be built with. */
int query_port_speed(struct ibv_context *pub, uint32_t port, uint64_t *speed) __asm__("ibv_query_port_speed");
int query_port_speed(struct ibv_context *pub, uint32_t port, uint64_t *speed)
{
	__typeof__(query_port_speed) *real = real_symbol(real_verbs(), "ibv_query_port_speed");

	if (!real)
		return errno = EOPNOTSUPP;
	if (!ours(pub))
		return real(pub, port, speed);
	GATE();
	return real(to_context(pub)->real, port, speed);
}
