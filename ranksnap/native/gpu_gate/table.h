/* Records that do not overlap, in order. Each begins with its `struct span`. The caller does the locking. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(hidden)

struct span {
	uintptr_t first;
	size_t size;
};

struct table {
	void **items;
	size_t count, room;
};

/* The first record that overlaps the range, or NULL. */
void *table_find(const struct table *table, uintptr_t first, size_t size);
void table_add(struct table *table, struct span *span);
void table_remove(struct table *table, const struct span *span);

/* From the last to the first, so the body may remove its item. */
#define FOR_EACH(type, item, table)                                 \
	for (size_t item##_left = (table)->count; item##_left--;)   \
		for (type *item = (table)->items[item##_left]; item; item = NULL)

#define END(record) ((record)->span.first + (record)->span.size)

/* A process that cannot spare a few bytes for its books would lose its GPU memory at the next checkpoint. */
void *enough(void *allocated);

#pragma GCC visibility pop
