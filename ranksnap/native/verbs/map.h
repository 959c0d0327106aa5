/* A hash table of 64-bit numbers. It has no lock: a table is not changed while others may read it. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct map_entry {
	uint64_t tag; /* the key plus one; zero in a free entry */
	uint64_t value;
};

struct map {
	struct map_entry *entries;
	uint32_t mask, count;
};

static inline uint32_t map_home(const struct map *map, uint64_t tag)
{
	return (uint32_t)((tag * 0x9e3779b97f4a7c15u) >> 32) & map->mask;
}

static inline struct map_entry *map_find(const struct map *map, uint64_t key)
{
	if (!map->count)
		return NULL;
	for (uint32_t i = map_home(map, key + 1); map->entries[i].tag; i = (i + 1) & map->mask)
		if (map->entries[i].tag == key + 1)
			return &map->entries[i];
	return NULL;
}

/* A key that is not listed stands for itself. */
static inline uint64_t map_translate(const struct map *map, uint64_t key)
{
	const struct map_entry *entry = map_find(map, key);

	return entry ? entry->value : key;
}

bool map_put(struct map *map, uint64_t key, uint64_t value);
void map_remove(struct map *map, uint64_t key);
void map_clear(struct map *map);
