/* What this process has done to a multicast object, so that it can do so again to a new one. */
#pragma once

#include "blocks.h"

#pragma GCC visibility push(hidden)

struct binding {
	struct block *memory;
	size_t offset, memory_offset, size;
	bool present;
	struct binding *next;
};

struct multicast {
	unsigned wanted; /* devices in all, if this process made it */
	uint64_t devices, joined; /* a bit for each that it has added; and has added to the present object */
	struct binding *bindings;
};

void multicast_attach(struct block *block);
/* Lets any block pass. */
void multicast_detach(struct block *block);

/* Each does only what is missing. `multicast_bind` waits until all processes have joined. */
int multicast_unbind(struct block *block);
int multicast_found(struct block *block, unsigned devices, size_t size);
int multicast_join(struct block *block);
int multicast_bind(struct block *block);

#pragma GCC visibility pop
