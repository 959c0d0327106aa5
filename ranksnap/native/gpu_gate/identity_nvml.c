/* NVML's side of identity.h: the functions that take or give a GPU's bus id, UUID or index. */
#include <stdio.h>
#include <string.h>

#include "identity.h"

struct short_pci {
	char id[16];
	unsigned domain, bus, device, product_ids[2];
};

struct long_pci {
	struct short_pci start;
	char id[32];
};

struct extended_pci {
	unsigned version, domain, bus, device, product_ids[2], classes[2];
	char id[32];
};

typedef int function(void *, void *, void *);

/* Each function has at most three arguments. Its variants differ in the size of a record, or not at all. */
#define FUNCTIONS(X)                                     \
	X(nvmlDeviceGetUUID, get_uuid)                   \
	X(nvmlDeviceGetIndex, get_index)                 \
	X(nvmlDeviceGetHandleByUUID, by_uuid)            \
	X(nvmlDeviceGetHandleByIndex, by_index)          \
	X(nvmlDeviceGetHandleByIndex_v2, by_index)       \
	X(nvmlDeviceGetHandleByPciBusId, by_bus)         \
	X(nvmlDeviceGetHandleByPciBusId_v2, by_bus)      \
	X(nvmlDeviceGetPciInfo, get_short)               \
	X(nvmlDeviceGetPciInfo_v2, get_short)            \
	X(nvmlDeviceGetPciInfo_v3, get_long)             \
	X(nvmlDeviceGetPciInfoExt, get_extended)         \
	X(nvmlDeviceGetNvLinkRemotePciInfo, link_short)  \
	X(nvmlDeviceGetNvLinkRemotePciInfo_v2, link_long)

#define REAL(name, translate) static function *_Atomic real_##name;
FUNCTIONS(REAL)

struct call {
	function *real;
	void *a, *b, *c;
	struct gpus gpus;
};

static int pass(const struct call *call)
{
	return call->real(call->a, call->b, call->c);
}

static int get_uuid(const struct call *call)
{
	const int status = pass(call);
	const struct identity *known = status ? NULL : identity_by_uuid(&call->gpus, ACTUAL, call->b);

	if (known)
		snprintf(call->b, (unsigned)(uintptr_t)call->c, "%s", known->uuid);
	return status;
}

static int by_uuid(const struct call *call)
{
	const struct identity *actual = call->a ? identity_by_uuid(&call->gpus, KNOWN, call->a) : NULL;

	return actual ? call->real((void *)actual->uuid, call->b, NULL) : pass(call);
}

static int by_bus(const struct call *call)
{
	const struct identity *actual;
	char text[32];
	uint64_t bus;

	if (!call->a || !identity_parse_bus(call->a, &bus) || !(actual = identity_by_bus(&call->gpus, KNOWN, bus)))
		return pass(call);
	snprintf(text, sizeof(text), "%08X:%02X:%02X.%X", BUS_PARTS(actual->bus));
	return call->real(text, call->b, NULL);
}

/* NVML numbers only the GPUs that the process may use, so the others are left out here too. */
static unsigned list_handles(const struct gpus *gpus, void *handles[MOST_GPUS])
{
	unsigned count = 0;

	for (unsigned i = 0; real_nvmlDeviceGetHandleByUUID && i < gpus->count; i++)
		count += !real_nvmlDeviceGetHandleByUUID((void *)gpus->ids[i][ACTUAL].uuid, &handles[count], NULL);
	return count;
}

static int by_index(const struct call *call)
{
	const unsigned index = (uintptr_t)call->a;
	void *handles[MOST_GPUS];

	if (!call->b || index >= list_handles(&call->gpus, handles))
		return pass(call);
	*(void **)call->b = handles[index];
	return 0;
}

static int get_index(const struct call *call)
{
	const int status = pass(call);
	void *handles[MOST_GPUS];

	for (unsigned index = status ? 0 : list_handles(&call->gpus, handles); index--;)
		if (handles[index] == call->a)
			*(unsigned *)call->b = index;
	return status;
}

/* `numbers` are the domain, the bus and the device. Either text may be NULL. */
static void rewrite(const struct gpus *gpus, unsigned *numbers, char *short_id, char *long_id)
{
	const struct identity *known;
	uint64_t bus;

	if (!identity_parse_bus(long_id ?: short_id, &bus) || !(known = identity_by_bus(gpus, ACTUAL, bus)))
		return;
	memcpy(numbers, (unsigned[]){ BUS_PARTS(known->bus) }, 3 * sizeof(*numbers));
	if (short_id)
		snprintf(short_id, 16, "%04X:%02X:%02X.%X", BUS_PARTS(known->bus & 0xffffffff));
	if (long_id)
		snprintf(long_id, 32, "%08X:%02X:%02X.%X", BUS_PARTS(known->bus));
}

static int describe(const struct call *call, struct short_pci *pci, bool is_long)
{
	const int status = pass(call);

	if (!status)
		rewrite(&call->gpus, (void *)pci + offsetof(struct short_pci, domain), pci->id,
			is_long ? ((struct long_pci *)pci)->id : NULL);
	return status;
}

static int get_short(const struct call *call)
{
	return describe(call, call->b, false);
}

static int get_long(const struct call *call)
{
	return describe(call, call->b, true);
}

static int link_short(const struct call *call)
{
	return describe(call, call->c, false);
}

static int link_long(const struct call *call)
{
	return describe(call, call->c, true);
}

static int get_extended(const struct call *call)
{
	const int status = pass(call);
	struct extended_pci *pci = call->b;

	if (!status)
		rewrite(&call->gpus, (void *)pci + offsetof(struct extended_pci, domain), NULL, pci->id);
	return status;
}

/* One of these functions may be built on another, and must not be translated twice. */
static int enter(int (*translate)(const struct call *), function *real, void *a, void *b, void *c)
{
	static __thread bool inside;
	struct call call = { .real = real, .a = a, .b = b, .c = c };
	int status;

	if (inside)
		return pass(&call);
	identity_read(&call.gpus);
	inside = true;
	status = call.gpus.count ? translate(&call) : pass(&call);
	inside = false;
	return status;
}

#define WRAPPER(name, translate)                               \
	static int wrap_##name(void *a, void *b, void *c)      \
	{                                                      \
		return enter(translate, real_##name, a, b, c); \
	}
FUNCTIONS(WRAPPER)

void *identity_nvml_export(const char *wanted, void *found)
{
#define CHOOSE(name, translate)       \
	if (!strcmp(wanted, #name)) { \
		real_##name = found;  \
		return wrap_##name;   \
	}
	FUNCTIONS(CHOOSE)
	return found;
}
