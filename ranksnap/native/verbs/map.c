#include "map.h"

#include <stdlib.h>

static void place(struct map *map, struct map_entry entry)
{
	uint32_t i = map_home(map, entry.tag);

	while (map->entries[i].tag && map->entries[i].tag != entry.tag)
		i = (i + 1) & map->mask;
	map->count += !map->entries[i].tag;
	map->entries[i] = entry;
}

static bool make_room(struct map *map)
{
	struct map larger = { .mask = map->mask * 2 | 15 };

	if (map->count < map->mask / 2)
		return true;
	larger.entries = calloc((size_t)larger.mask + 1, sizeof(*larger.entries));
	if (!larger.entries)
		return false;
	for (uint32_t i = 0; map->count && i <= map->mask; i++)
		if (map->entries[i].tag)
			place(&larger, map->entries[i]);
	free(map->entries);
	*map = larger;
	return true;
}

bool map_put(struct map *map, uint64_t key, uint64_t value)
{
	if (key == UINT64_MAX || !make_room(map))
		return false;
	place(map, (struct map_entry){ key + 1, value });
	return true;
}

void map_remove(struct map *map, uint64_t key)
{
	struct map_entry *found = map_find(map, key);

	if (!found)
		return;
	found->tag = 0;
	map->count--;
	/* The entries after it may have been pushed past it, so they find their places anew. */
	for (uint32_t i = (found - map->entries + 1) & map->mask; map->entries[i].tag; i = (i + 1) & map->mask) {
		struct map_entry moved = map->entries[i];

		map->entries[i].tag = 0;
		map->count--;
		place(map, moved);
	}
}

void map_clear(struct map *map)
{
	free(map->entries);
	*map = (struct map){ 0 };
}
