/*
 * The tables that turn the ids which the application knows ("virtual") into today's real ones.
 * The keeper writes them into the control folder. They change only while the process is sealed, so
 * the data path reads them without a lock.
 */
#pragma once

#include <infiniband/verbs.h>

#include "map.h"

#define NO_INDEX (-1)

/* One RDMA device of the job, on any node. */
struct adapter {
	struct adapter *next;
	uint64_t id;
	struct map qps, real_qps, keys, rendezvous, real_rendezvous;
};

/* One GID or LID of an adapter. A LID is kept in a GID that is otherwise zero. */
struct address {
	union ibv_gid virtual, real;
	const struct adapter *adapter;
};

/* The GIDs of a device's ports, or their partition keys, each of which is kept as a LID is. */
struct slots {
	struct local_slot {
		uint8_t port;
		uint16_t index;
		int real_index; /* NO_INDEX if this node has none for it */
		union ibv_gid value;
	} *entries;
	size_t count;
};

/* One of this node's devices as the job first saw it, and the device that stands in for it. */
struct alias {
	struct alias *next;
	uint64_t adapter, guid, real_guid;
	char name[IBV_SYSFS_NAME_MAX], real_name[IBV_SYSFS_NAME_MAX];
	uint16_t lids[256];
	struct slots gids, pkeys;
};

/* Each replaces its table with the one in `text`, or returns false and changes nothing. */
bool ids_parse(char *text);
bool aliases_parse(char *text);

/* The same, from the control folder. A file that is absent is an empty table. */
bool ids_load(void);
bool aliases_load(void);
bool table_load(const char *name, bool (*parse)(char *text));

/* Whether any id may differ from its real value. */
bool ids_in_force(void);
/* Whether an address or a queue pair number does, and not only keys. */
bool ids_have_moved(void);

/* For one that is not listed, an adapter on which every id is its own real value. Never NULL. */
const struct adapter *ids_adapter(uint64_t id);
extern const struct adapter unlisted_adapter;

/* NULL for an address outside the job. */
const struct address *ids_by_gid(const union ibv_gid *gid, bool real);
const struct address *ids_by_lid(uint16_t lid, bool real);

static inline uint16_t lid_of(const union ibv_gid *gid)
{
	return be64toh(gid->global.interface_id);
}

/* NULL until the job's ids have changed for the first time. */
const struct alias *aliases(void);
const struct local_slot *slot_at(const struct slots *table, uint8_t port, int index, bool real);
