#include "table.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void *enough(void *allocated)
{
	if (!allocated) {
		fputs("ranksnap: out of memory in a CUDA call\n", stderr);
		abort();
	}
	return allocated;
}

/* The place of the first record that ends after the address. */
static size_t place_of(const struct table *table, uintptr_t address)
{
	size_t low = 0, high = table->count;

	while (low < high) {
		const size_t middle = (low + high) / 2;
		const struct span *span = table->items[middle];

		if (span->first + span->size <= address)
			low = middle + 1;
		else
			high = middle;
	}
	return low;
}

void *table_find(const struct table *table, uintptr_t first, size_t size)
{
	const size_t place = place_of(table, first);
	struct span *span = place < table->count ? table->items[place] : NULL;

	return span && size && span->first <= first + (size - 1) ? span : NULL;
}

void table_add(struct table *table, struct span *span)
{
	const size_t place = place_of(table, span->first);

	if (table->count == table->room) {
		table->room = 2 * table->room + 16;
		table->items = enough(realloc(table->items, table->room * sizeof(*table->items)));
	}
	memmove(&table->items[place + 1], &table->items[place], (table->count++ - place) * sizeof(*table->items));
	table->items[place] = span;
}

void table_remove(struct table *table, const struct span *span)
{
	const size_t place = place_of(table, span->first);

	memmove(&table->items[place], &table->items[place + 1], (--table->count - place) * sizeof(*table->items));
}
