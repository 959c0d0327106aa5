/*
 * A process that is restored onto other GPUs has cached the old ones' PCI bus ids and UUIDs, as has its copy of
 * the driver's library. So it goes on knowing each GPU by the ids that it first saw, and they are translated on
 * the way to and from NVML and sysfs. ranksnap/node/gpu/moves.py writes the file that this reads.
 *
 * What CUDA gives as a device's UUID and as its PCI attributes is left alone. A CUDA runtime that starts up
 * checks those against the driver's own, and would refuse to run.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(hidden)

#define LIBNVML "libnvidia-ml.so.1"
#define MOST_GPUS 64
#define UUID_TEXT 48

/* A bus id as a number: the domain, and then 8 bits of bus, 5 of device and 3 of function. */
#define BUS_PARTS(id) (unsigned)((id) >> 16), (unsigned)((id) >> 8 & 0xff), (unsigned)((id) >> 3 & 0x1f), (unsigned)((id) & 7)

struct identity {
	char uuid[UUID_TEXT];
	uint64_t bus;
};

enum side { KNOWN, ACTUAL };

/* In the order of the node on which the process first saw them. There are none unless it has moved since. */
struct gpus {
	unsigned count;
	struct identity ids[MOST_GPUS][2];
};

/* The text of one of the files that moves.py writes, to be freed, or NULL. */
char *identity_file(const char *name);
void identity_read(struct gpus *gpus);
/* That of the GPU which is now behind the device. */
bool identity_uuid(int device, char uuid[UUID_TEXT]);
/* Each finds the GPU that has this id on that side, and gives its identity on the other. NULL if there is none. */
const struct identity *identity_by_uuid(const struct gpus *gpus, enum side side, const char *uuid);
const struct identity *identity_by_bus(const struct gpus *gpus, enum side side, uint64_t bus);
/* Reads [DOMAIN:]BUS:DEVICE[.FUNCTION], in hexadecimal. */
bool identity_parse_bus(const char *text, uint64_t *bus);

/* For replace_exports on NVML. */
void *identity_nvml_export(const char *name, void *function);

#pragma GCC visibility pop
