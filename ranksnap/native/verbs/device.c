#include "device.h"

#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#include "gate.h"
#include "loaded.h"
#include "real.h"

static struct list devices = LIST_INIT(devices);
static uint16_t known;

/* Held, because it is what keeps the real devices alive. */
static struct ibv_device **real_list;

void device_mark(void)
{
}

bool devices_are_listed(void)
{
	return known;
}

const struct alias *device_alias(const struct device *device)
{
	const struct alias *alias = aliases();

	while (alias && strcmp(alias->name, device->pub.name))
		alias = alias->next;
	return alias;
}

/* With no table, an index is its own counterpart. */
static int counterpart(const struct slots *table, uint8_t port, int index, bool from_real)
{
	const struct local_slot *slot = table ? slot_at(table, port, index, from_real) : NULL;

	return !table ? index : !slot ? NO_INDEX : from_real ? slot->index : slot->real_index;
}

static const struct slots *device_gids(const struct device *device)
{
	const struct alias *alias = device_alias(device);

	return alias ? &alias->gids : NULL;
}

const struct slots *device_pkeys(const struct device *device)
{
	const struct alias *alias = device_alias(device);

	return alias && alias->pkeys.count ? &alias->pkeys : NULL;
}

int real_gid_index(const struct device *device, uint8_t port, int index)
{
	return counterpart(device_gids(device), port, index, false);
}

int virtual_gid_index(const struct device *device, uint8_t port, int real_index)
{
	return counterpart(device_gids(device), port, real_index, true);
}

int real_pkey_index(const struct device *device, uint8_t port, int index)
{
	return counterpart(device_pkeys(device), port, index, false);
}

int virtual_pkey_index(const struct device *device, uint8_t port, int real_index)
{
	return counterpart(device_pkeys(device), port, real_index, true);
}

struct device *device_present(__u64 *guid, uint32_t *index)
{
	FOR_EACH(struct device, device, &devices) {
		/* libibverbs still has the GUID of a device with this name on the node that we came from. */
		const struct alias *alias = device_alias(device);

		if (!device->real || (alias ? htobe64(alias->real_guid) : device->guid) != *guid ||
		    (index && *index != UINT32_MAX && (int)*index != REAL(ibv_get_device_index)(device->real)))
			continue;
		*guid = device->guid;
		if (index && *index != UINT32_MAX)
			*index = device->index;
		return device;
	}
	return NULL;
}

struct device *device_named(const char *name)
{
	FOR_EACH(struct device, device, &devices)
		if (!strcmp(device->pub.name, name))
			return device;
	return NULL;
}

/* Devices are never freed: the application may keep a pointer to one for as long as it likes. */
static int adopt(struct ibv_device *real)
{
	const struct alias *alias = aliases();
	struct device *device;

	while (alias && strcmp(alias->real_name, real->name))
		alias = alias->next;
	if (aliases() && !alias)
		return 0; /* the job's other nodes have not been told of it */
	device = device_named(alias ? alias->name : real->name);
	if (!device) {
		device = calloc(1, sizeof(*device));
		if (!device)
			return ENOMEM;
		device->pub = *real;
		device->pub._ops = (struct _ibv_device_ops){ ._dummy2 = (void *)device_mark };
		if (alias && strcmp(alias->name, real->name)) {
			strcpy(device->pub.name, alias->name);
			strcat(strcpy(device->pub.ibdev_path, SYSFS_DEVICES), alias->name);
		}
		device->guid = alias ? htobe64(alias->guid) : REAL(ibv_get_device_guid)(real);
		device->index = REAL(ibv_get_device_index)(real);
		device->ordinal = known++;
		list_append(&devices, &device->link);
	}
	memcpy(device->pub.dev_name, real->dev_name, sizeof(real->dev_name));
	memcpy(device->pub.dev_path, real->dev_path, sizeof(real->dev_path));
	device->real = real;
	return 0;
}

/* libibverbs takes a device with the numbers of one that it knows for that one, on whichever node. */
static bool has_stale_name(const struct ibv_device *real)
{
	char path[2 * IBV_SYSFS_PATH_MAX], name[IBV_SYSFS_NAME_MAX + 1] = "";
	bool stale;
	int fd;

	snprintf(path, sizeof(path), "/sys/class/infiniband_verbs/%s/ibdev", real->dev_name);
	if ((fd = open(path, O_RDONLY | O_CLOEXEC)) < 0)
		return false;
	stale = read(fd, name, sizeof(name) - 1) > 0 && (name[strcspn(name, "\n")] = 0, strcmp(name, real->name));
	close(fd);
	return stale;
}

static int find_nothing(void)
{
	errno = ENOENT;
	return -1;
}

/* It forgets a device only once it has made a list while that device's file was missing. */
static void make_libibverbs_forget(void)
{
	static const char *const names[] = { "stat", "stat64", "__xstat", "__xstat64" };
	void *usual[sizeof(names) / sizeof(*names)];
	struct ibv_device **none;

	for (size_t i = 0; i < sizeof(names) / sizeof(*names); i++)
		usual[i] = swap_import("libibverbs.so.1", names[i], find_nothing);
	if ((none = REAL(ibv_get_device_list)(NULL)))
		REAL(ibv_free_device_list)(none);
	for (size_t i = 0; i < sizeof(names) / sizeof(*names); i++)
		if (usual[i])
			swap_import("libibverbs.so.1", names[i], usual[i]);
}

static struct ibv_device **list_real_devices(void)
{
	struct ibv_device **list = REAL(ibv_get_device_list)(NULL);

	for (struct ibv_device **real = list; aliases() && real && *real; real++)
		if (has_stale_name(*real)) {
			REAL(ibv_free_device_list)(list);
			make_libibverbs_forget();
			return REAL(ibv_get_device_list)(NULL);
		}
	return list;
}

int devices_refresh(void)
{
	struct ibv_device **fresh = list_real_devices();
	int error = 0;

	if (!fresh)
		return errno;
	FOR_EACH(struct device, device, &devices)
		device->real = NULL;
	for (struct ibv_device **real = fresh; *real && !error; real++)
		error = adopt(*real);
	if (real_list)
		REAL(ibv_free_device_list)(real_list);
	real_list = fresh;
	return error;
}

struct ibv_device **devices_list(int *count)
{
	const int error = devices_refresh();
	struct ibv_device **list = error ? fail(error) : calloc(known + 1, sizeof(*list));
	int found = 0;

	FOR_EACH(struct device, device, &devices)
		if (list && device->real)
			list[found++] = &device->pub;
	if (count)
		*count = found;
	return list;
}

__be64 ibv_get_device_guid(struct ibv_device *pub)
{
	return to_device(pub) ? to_device(pub)->guid : REAL(ibv_get_device_guid)(pub);
}

int ibv_get_device_index(struct ibv_device *pub)
{
	return to_device(pub) ? to_device(pub)->index : REAL(ibv_get_device_index)(pub);
}
