/*
 * NCCL and UCX look a device up in sysfs whenever they connect, by the name and the GID index that they know. Once
 * those differ from the real ones, the calls with which loaded code looks at a path come here. Until then no call
 * does, so a job that stays on like nodes pays nothing.
 */
#include "sysfs.h"

#include <limits.h>
#include <stdio.h>

#include "device.h"
#include "gate.h"
#include "loaded.h"

/* The number that follows `word` at the cursor, which it passes. */
static bool take(const char **cursor, const char *word, int *number)
{
	const char *at = *cursor + strlen(word);

	if (strncmp(*cursor, word, strlen(word)) || !strspn(at, "0123456789") || strspn(at, "0123456789") > 5)
		return false;
	for (*number = 0; *at >= '0' && *at <= '9'; at++)
		*number = *number * 10 + *at - '0';
	*cursor = at;
	return true;
}

/* The real index of the table's entry that `rest` names, if it names one that this node has. */
static int real_entry(const struct device *device, const char *rest)
{
	int port, index;

	if (!take(&rest, "/ports/", &port) || port > UINT8_MAX)
		return NO_INDEX;
	if (take(&rest, "/pkeys/", &index))
		return *rest ? NO_INDEX : real_pkey_index(device, port, index);
	if (take(&rest, "/gids/", &index) || take(&rest, "/gid_attrs/types/", &index) ||
	    take(&rest, "/gid_attrs/ndevs/", &index))
		return *rest ? NO_INDEX : real_gid_index(device, port, index);
	return NO_INDEX;
}

/* The dot keeps a path from being translated twice, where one preloaded library calls another. */
static const char *real_path(const char *path, char real[PATH_MAX])
{
	const char *name = path + strlen(SYSFS_DEVICES), *rest = strchrnul(name, '/');
	const struct device *device;
	const struct alias *alias;
	int index, length;

	snprintf(real, PATH_MAX, "%.*s", (int)(rest - name), name);
	GATE();
	if (!(device = device_named(real)) || !(alias = device_alias(device)) || !device->real)
		return path;
	if ((index = real_entry(device, rest)) == NO_INDEX)
		length = snprintf(real, PATH_MAX, SYSFS_DEVICES "./%s%s", alias->real_name, rest);
	else
		length = snprintf(real, PATH_MAX, SYSFS_DEVICES "./%s%.*s/%d", alias->real_name,
				  (int)(strrchr(rest, '/') - rest), rest, index);
	return length < PATH_MAX ? real : path;
}

typedef intptr_t any_function(const void *, const void *, const void *, const void *);

/* Apart, so that other paths need no room on the stack. */
static OUT_OF_LINE intptr_t call_translated(any_function *function, const void **arguments, int place)
{
	char real[PATH_MAX];

	arguments[place] = real_path(arguments[place], real);
	return function(arguments[0], arguments[1], arguments[2], arguments[3]);
}

/* Within the gate, the caller is the real libibverbs, which has the real names. */
static intptr_t call(any_function *function, const void **arguments, int place)
{
	const char *path = arguments[place];

	if (path && !strncmp(path, SYSFS_DEVICES, strlen(SYSFS_DEVICES)) && !gate_is_held())
		return call_translated(function, arguments, place);
	return function(arguments[0], arguments[1], arguments[2], arguments[3]);
}

/* Each with the place of its path. All are declared by the registers that they use. */
#define CALLS(X)                                                                                          \
	X(open, 0) X(open64, 0) X(__open_2, 0) X(__open64_2, 0) X(fopen, 0) X(fopen64, 0) X(opendir, 0)   \
	X(openat, 1) X(openat64, 1) X(__openat_2, 1) X(__openat64_2, 1) X(access, 0) X(stat, 0)           \
	X(stat64, 0) X(realpath, 0) X(__realpath_chk, 0) X(readlink, 0) X(__readlink_chk, 0)

#define WRAP(name, place)                                                                                 \
	any_function next_##name __asm__(#name);                                                          \
	static intptr_t wrap_##name(const void *a, const void *b, const void *c, const void *d)           \
	{                                                                                                 \
		return call(next_##name, (const void *[]){ a, b, c, d }, place);                          \
	}
CALLS(WRAP)

static void *wrapper_of(const char *called)
{
#define MATCH(name, place) if (!strcmp(called, #name)) return wrap_##name;
	CALLS(MATCH)
	return NULL;
}

static bool is_renumbered(const struct slots *table)
{
	for (size_t i = 0; i < table->count; i++)
		if (table->entries[i].real_index != table->entries[i].index && table->entries[i].real_index != NO_INDEX)
			return true;
	return false;
}

void sysfs_install(void)
{
	for (const struct alias *alias = aliases(); alias; alias = alias->next)
		if (strcmp(alias->name, alias->real_name) || is_renumbered(&alias->gids) || is_renumbered(&alias->pkeys))
			return swap_imports_everywhere(wrapper_of);
}
