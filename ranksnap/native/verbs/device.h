/* Devices, under the names and the indexes of GIDs and partition keys that the job first saw. */
#pragma once

#include "ids.h"
#include "list.h"

#define SYSFS_DEVICES "/sys/class/infiniband/"

struct device {
	struct ibv_device pub;
	/* Vendor libraries look here for their own mark. Finding none, they report themselves absent. */
	char no_vendor[256];
	struct list link;
	struct ibv_device *real; /* NULL if this node has none for it */
	__be64 guid;
	int index;
	uint16_t ordinal;
};

/* Our devices and contexts hold this in place of an operation that nobody calls. */
void device_mark(void);

static inline struct device *to_device(struct ibv_device *pub)
{
	return pub->_ops._dummy2 == (void *)device_mark ? (struct device *)pub : NULL;
}

int devices_refresh(void);
/* Refreshes them, and gives those that this node has. The caller frees the list. */
struct ibv_device **devices_list(int *count);
bool devices_are_listed(void);
struct device *device_named(const char *name);
/* Makes a real GUID and index virtual. `index` is NULL where an older librdmacm has left no room for it. */
struct device *device_present(__u64 *guid, uint32_t *index);
const struct alias *device_alias(const struct device *device);
int real_gid_index(const struct device *device, uint8_t port, int index);
int virtual_gid_index(const struct device *device, uint8_t port, int real_index);
/* NULL while the job knows the real ones. */
const struct slots *device_pkeys(const struct device *device);
int real_pkey_index(const struct device *device, uint8_t port, int index);
int virtual_pkey_index(const struct device *device, uint8_t port, int real_index);
