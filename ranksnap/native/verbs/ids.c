#include "ids.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "control.h"

struct table {
	struct adapter *adapters;
	struct address *addresses;
	size_t count;
	struct map by_virtual, by_real; /* a GID's hash -> its index in `addresses` */
	bool moved;
};

const struct adapter unlisted_adapter;
static struct table table;
static struct alias *alias_list;

bool ids_in_force(void)
{
	return table.adapters;
}

bool ids_have_moved(void)
{
	return table.moved;
}

const struct alias *aliases(void)
{
	return alias_list;
}

const struct adapter *ids_adapter(uint64_t id)
{
	for (const struct adapter *adapter = table.adapters; adapter; adapter = adapter->next)
		if (adapter->id == id)
			return adapter;
	return &unlisted_adapter;
}

static uint64_t hash(const union ibv_gid *gid)
{
	uint64_t mixed = gid->global.subnet_prefix * 0xff51afd7ed558ccdu;

	return ((mixed ^ mixed >> 29) + be64toh(gid->global.interface_id)) & INT64_MAX;
}

const struct address *ids_by_gid(const union ibv_gid *gid, bool real)
{
	const struct map_entry *entry = map_find(real ? &table.by_real : &table.by_virtual, hash(gid));
	const struct address *address = entry ? &table.addresses[entry->value] : NULL;

	return address && !memcmp(real ? &address->real : &address->virtual, gid, sizeof(*gid)) ? address : NULL;
}

const struct address *ids_by_lid(uint16_t lid, bool real)
{
	return ids_by_gid(&(union ibv_gid){ .global.interface_id = htobe64(lid) }, real);
}

const struct local_slot *slot_at(const struct slots *table, uint8_t port, int index, bool real)
{
	for (size_t i = 0; i < table->count; i++) {
		const struct local_slot *slot = &table->entries[i];

		if (slot->port == port && (real ? slot->real_index : slot->index) == index)
			return slot;
	}
	return NULL;
}

static const char hex_digits[] = "0123456789abcdef";

static bool take_number(char **line, uint64_t limit, uint64_t *value)
{
	return control_number(line, value) && *value <= limit;
}

static bool take_address(char **line, union ibv_gid *gid)
{
	char *word = control_word(line);
	uint64_t lid;

	*gid = (union ibv_gid){ 0 };
	if (word && strlen(word) == 32 && strspn(word, hex_digits) == 32) {
		for (int i = 0; i < 32; i++)
			gid->raw[i / 2] = gid->raw[i / 2] << 4 | (strchr(hex_digits, word[i]) - hex_digits);
		return true;
	}
	if (!take_number(&word, UINT16_MAX, &lid))
		return false;
	gid->global.interface_id = htobe64(lid);
	return true;
}

static bool take_name(char **line, char name[IBV_SYSFS_NAME_MAX])
{
	const char *word = control_word(line);

	return word && *word && strlen(word) < IBV_SYSFS_NAME_MAX && strcpy(name, word);
}

/* Room for one more item in an array that doubles whenever its length is a power of two. */
static void *grown(void *array, size_t count, size_t size)
{
	return count & (count - 1) ? array : reallocarray(array, count ? 2 * count : 1, size);
}

static bool add_address(struct table *into, char *line)
{
	struct address address = { .adapter = into->adapters }, *addresses;

	if (!take_address(&line, &address.virtual) || !take_address(&line, &address.real))
		return false;
	addresses = grown(into->addresses, into->count, sizeof(address));
	if (!addresses)
		return false;
	into->addresses = addresses;
	addresses[into->count] = address;
	into->moved |= memcmp(&address.virtual, &address.real, sizeof(address.real)) != 0;
	return map_put(&into->by_virtual, hash(&address.virtual), into->count) &&
	       map_put(&into->by_real, hash(&address.real), into->count++);
}

static bool add_pair(char *line, struct map *forward, struct map *backward)
{
	uint64_t from, to;

	return take_number(&line, UINT32_MAX, &from) && take_number(&line, UINT32_MAX, &to) &&
	       map_put(forward, from, to) && (!backward || map_put(backward, to, from));
}

static bool parse_id_line(struct table *into, char *line)
{
	const char *kind = control_word(&line) ?: "";
	struct adapter *adapter = into->adapters;

	if (!strcmp(kind, "adapter")) {
		adapter = calloc(1, sizeof(*adapter));
		if (!adapter)
			return false;
		adapter->next = into->adapters;
		into->adapters = adapter;
		return control_number(&line, &adapter->id);
	}
	if (!strcmp(kind, "address"))
		return adapter && add_address(into, line);
	if (!strcmp(kind, "qp")) {
		into->moved = true;
		return adapter && add_pair(line, &adapter->qps, &adapter->real_qps);
	}
	if (!strcmp(kind, "key"))
		return adapter && add_pair(line, &adapter->keys, NULL);
	if (!strcmp(kind, "rendezvous"))
		return adapter && add_pair(line, &adapter->rendezvous, &adapter->real_rendezvous);
	return true; /* from a later keeper */
}

static void free_table(struct table *old)
{
	for (struct adapter *adapter = old->adapters, *next; adapter; adapter = next) {
		next = adapter->next;
		map_clear(&adapter->qps);
		map_clear(&adapter->real_qps);
		map_clear(&adapter->keys);
		map_clear(&adapter->rendezvous);
		map_clear(&adapter->real_rendezvous);
		free(adapter);
	}
	map_clear(&old->by_virtual);
	map_clear(&old->by_real);
	free(old->addresses);
}

bool ids_parse(char *text)
{
	struct table fresh = { 0 };

	for (char *line; (line = control_line(&text));)
		if (!parse_id_line(&fresh, line)) {
			free_table(&fresh);
			return false;
		}
	free_table(&table);
	table = fresh;
	return true;
}

static bool add_slot(struct slots *table, uint64_t last_index, char *line)
{
	struct local_slot entry = { .real_index = NO_INDEX }, *entries;
	uint64_t port, index, real_index;

	if (!take_number(&line, 255, &port) || !take_number(&line, last_index, &index) ||
	    !take_address(&line, &entry.value))
		return false;
	entry.port = port;
	entry.index = index;
	if (take_number(&line, last_index, &real_index))
		entry.real_index = real_index;
	entries = grown(table->entries, table->count, sizeof(entry));
	if (!entries)
		return false;
	table->entries = entries;
	entries[table->count++] = entry;
	return true;
}

static bool parse_alias_line(struct alias **list, char *line)
{
	const char *kind = control_word(&line) ?: "";
	struct alias *alias = *list;
	uint64_t port, lid;

	if (!strcmp(kind, "device")) {
		alias = calloc(1, sizeof(*alias));
		if (!alias)
			return false;
		alias->next = *list;
		*list = alias;
		return control_number(&line, &alias->adapter) && take_name(&line, alias->name) &&
		       take_name(&line, alias->real_name) && control_number(&line, &alias->guid) &&
		       control_number(&line, &alias->real_guid);
	}
	if (!strcmp(kind, "index"))
		return alias && add_slot(&alias->gids, UINT8_MAX, line);
	if (!strcmp(kind, "pkey"))
		return alias && add_slot(&alias->pkeys, UINT16_MAX, line);
	if (!strcmp(kind, "port")) {
		if (!alias || !take_number(&line, 255, &port) || !take_number(&line, UINT16_MAX, &lid))
			return false;
		alias->lids[port] = lid;
	}
	return true;
}

static void free_aliases(struct alias *alias)
{
	for (struct alias *next; alias; alias = next) {
		next = alias->next;
		free(alias->gids.entries);
		free(alias->pkeys.entries);
		free(alias);
	}
}

bool aliases_parse(char *text)
{
	struct alias *fresh = NULL;

	for (char *line; (line = control_line(&text));)
		if (!parse_alias_line(&fresh, line)) {
			free_aliases(fresh);
			return false;
		}
	free_aliases(alias_list);
	alias_list = fresh;
	return true;
}

bool table_load(const char *name, bool (*parse)(char *text))
{
	struct control_text text = { 0 };
	char path[PATH_MAX];
	bool loaded;
	int fd;

	snprintf(path, sizeof(path), "%s/%s", control_folder(), name);
	fd = open(path, O_RDONLY | O_CLOEXEC);
	if (fd < 0)
		return errno == ENOENT && parse(NULL);
	loaded = control_read(fd, &text) && parse(text.data);
	close(fd);
	free(text.data);
	return loaded;
}

bool ids_load(void)
{
	return table_load("verbs.ids", ids_parse);
}

bool aliases_load(void)
{
	return table_load("verbs.devices", aliases_parse);
}
