/* What the gate tells the verbs library of the dma-bufs that the CUDA driver has made. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* All that it takes to make one again. */
struct dmabuf_origin {
	uint64_t serial; /* the same for every descriptor of one dma-buf, and for those that replace it */
	uintptr_t address;
	size_t size;
	uint64_t flags, buffer_id;
	int device;
};

#define DMABUF_FREED (-1)

/* False for any other descriptor. It never calls the driver. */
bool ranksnap_gate_find_dmabuf(int fd, struct dmabuf_origin *origin);

/*
 * Exports that range again, past the closed gate. Gives the driver's status, or DMABUF_FREED. Only for a control
 * thread, and only once the keeper has seen that the driver takes calls and the memory is back.
 */
int ranksnap_gate_export_dmabuf(const struct dmabuf_origin *origin, int *fd);
