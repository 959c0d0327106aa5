/* Contexts, and each thread's stack of them. Each costs a page of its GPU's memory. */
#include "driver.h"

#define DEEPEST 16

static struct context primaries[MOST_GPUS];
static __thread struct context *stack[DEEPEST];
static __thread int depth;

struct context *current_context(void) { return depth ? stack[depth - 1] : NULL; }

void set_current_context(struct context *context)
{
	if (!context)
		depth -= depth > 0;
	else
		stack[(depth += !depth) - 1] = context;
}

int check_context(const struct context *context) { return !context ? INVALID_CONTEXT : context->memory ? OK : CONTEXT_DESTROYED; }

void forget_contexts(void)
{
	memset(primaries, 0, sizeof primaries);
	depth = 0;
}

/* In exclusive mode, only one process may have contexts on a GPU. */
int check_exclusive(int device)
{
	unsigned all = 0, ours = 0;

	if (!number_setting("compute-mode"))
		return OK;
	ledger_used(MAILBOX->devices[device].uuid, &all);
	EACH(memory, memories)
		ours += memory->header && memory->facts.kind == OF_CONTEXT && memory->location.id == device;
	return all > ours ? DEVICE_UNAVAILABLE : OK;
}

static int create(struct context *context, int device)
{
	const struct header facts = { .size = PAGE, .kind = OF_CONTEXT };
	int result = check_exclusive(device) ?: memory_create(facts, (struct location){ AT_DEVICE, device }, &context->memory);

	if (!result)
		context->memory->uses = 1;
	context->device = device;
	return result;
}

/* cuMem memory outlives it. */
static void destroy(struct context *context)
{
	await_context(context);
	if (!context->memory)
		return;
	free_allocations(context);
	context->memory->uses = 0;
	memory_collect(context->memory);
	context->memory = NULL;
	context->peers = 0;
	context->ends++;
}

ENTRY(cuDevicePrimaryCtxRetain, struct context **context, int device)
{
	const int fault = fault_at("context");

	CALL_IF(fault ?: check_device(device));
	int result = primaries[device].memory ? OK : create(&primaries[device], device);
	if (!result)
		(*context = &primaries[device])->retained++;
	return result;
}

ENTRY(cuDevicePrimaryCtxRelease_v2, int device)
{
	CALL_IF(check_device(device));
	if (!primaries[device].retained)
		return INVALID_CONTEXT;
	if (!--primaries[device].retained)
		destroy(&primaries[device]);
	return OK;
}

ENTRY(cuDevicePrimaryCtxReset_v2, int device)
{
	CALL_IF(check_device(device));
	destroy(&primaries[device]);
	return OK;
}

ENTRY(cuDevicePrimaryCtxGetState, int device, unsigned *flags, int *active)
{
	CALL_IF(check_device(device));
	*flags = primaries[device].flags;
	*active = !!primaries[device].memory;
	return OK;
}

static int push(struct context *context)
{
	if (!context || depth == DEEPEST)
		return INVALID_VALUE;
	stack[depth++] = context;
	return OK;
}

ENTRY(cuCtxCreate_v2, struct context **context, unsigned flags, int device)
{
	const int fault = fault_at("context");

	CALL_IF(fault ?: check_device(device));
	(*context = calloc(1, sizeof **context))->flags = flags;
	return create(*context, device) ?: push(*context);
}

ENTRY(cuCtxDestroy_v2, struct context *context)
{
	CALL_IF(check_context(context));
	if (context == &primaries[context->device])
		return INVALID_CONTEXT;
	destroy(context);
	depth -= context == current_context();
	return OK;
}

ENTRY(cuCtxGetCurrent, struct context **context)
{
	CALL;
	*context = current_context();
	return OK;
}

ENTRY(cuCtxSetCurrent, struct context *context)
{
	CALL;
	set_current_context(context);
	return OK;
}

ENTRY(cuCtxPushCurrent_v2, struct context *context)
{
	CALL;
	return push(context);
}

ENTRY(cuCtxPopCurrent_v2, struct context **context)
{
	CALL;
	if (context)
		*context = current_context();
	return depth ? depth--, OK : INVALID_CONTEXT;
}

ENTRY(cuCtxGetDevice, int *device)
{
	CALL_IN_CONTEXT;
	*device = current_context()->device;
	return OK;
}

ENTRY(cuCtxGetFlags, unsigned *flags)
{
	CALL_IN_CONTEXT;
	*flags = current_context()->flags;
	return OK;
}

ENTRY(cuCtxSetFlags, unsigned flags)
{
	CALL_IN_CONTEXT;
	current_context()->flags = flags;
	return OK;
}

/* It opens the peer's cuMemAlloc memory to kernels. cuMem memory has its own access. */
ENTRY(cuCtxEnablePeerAccess, struct context *peer, unsigned flags)
{
	CALL_IF(check_context(current_context()) ?: check_context(peer));
	struct context *context = current_context();
	if (flags || peer->device == context->device)
		return flags ? INVALID_VALUE : INVALID_DEVICE;
	if (context->peers & 1 << peer->device)
		return PEER_ALREADY_ENABLED;
	context->peers |= 1 << peer->device;
	return OK;
}

ENTRY(cuCtxDisablePeerAccess, struct context *peer)
{
	CALL_IF(check_context(current_context()) ?: check_context(peer));
	if (!(current_context()->peers & 1 << peer->device))
		return PEER_NOT_ENABLED;
	current_context()->peers &= ~(1 << peer->device);
	return OK;
}
