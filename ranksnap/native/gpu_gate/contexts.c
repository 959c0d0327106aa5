#include "contexts.h"

#include <stdlib.h>

#include "allocations.h"
#include "grants.h"

static struct table created;

bool context_is_created(const void *context)
{
	LOCKED(&books);
	return table_find(&created, (uintptr_t)context, 1);
}

/* A green context is a part of the primary one, which is what its memory belongs to. */
int context_current(void **context, int *device)
{
	const int status = CU(cuCtxGetCurrent, context) ?: CU(cuCtxGetDevice, device);

	if (status || context_is_created(*context))
		return status;
	return CU(cuDevicePrimaryCtxRetain, context, *device) ?: CU(cuDevicePrimaryCtxRelease_v2, *device);
}

static bool visit_one(void *context, bool (*visit)(void *, int, void *), void *argument)
{
	int device;
	bool go_on;

	if (CU(cuCtxPushCurrent_v2, context))
		return false;
	go_on = !CU(cuCtxGetDevice, &device) && visit(context, device, argument);
	CU(cuCtxPopCurrent_v2, &context);
	return go_on;
}

static void *created_after(const void *context)
{
	const uintptr_t from = (uintptr_t)context + 1;
	const struct span *next;

	LOCKED(&books);
	return (next = table_find(&created, from, -from)) ? (void *)next->first : NULL;
}

bool contexts_visit(bool (*visit)(void *context, int device, void *argument), void *argument)
{
	int count = 0, active;
	bool go_on = true;
	unsigned flags;
	void *context;

	CU(cuDeviceGetCount, &count);
	for (int device = 0; device < count && go_on; device++)
		if (!CU(cuDevicePrimaryCtxGetState, device, &flags, &active) && active &&
		    (go_on = !CU(cuDevicePrimaryCtxRetain, &context, device))) {
			go_on = visit_one(context, visit, argument);
			CU(cuDevicePrimaryCtxRelease_v2, device);
		}
	for (context = NULL; go_on && (context = created_after(context));)
		go_on = visit_one(context, visit, argument);
	return go_on;
}

static bool synchronise(void *context, int device, void *failure)
{
	const int status = CU(cuCtxSynchronize);

	(void)context, (void)device;
	*(int *)failure = *(int *)failure ?: status;
	return true;
}

int contexts_synchronise(void)
{
	int status = 0;

	return contexts_visit(synchronise, &status) ? status : INVALID_CONTEXT;
}

static int retain_primary(void **context, int device)
{
	const int status = grants_forbid(device) ? INVALID_DEVICE : DRIVER(retain_primary)(context, device);

	if (!status && owning())
		allocations_meet(device);
	return status;
}

/* The variants have up to five arguments, all in registers. */
static int create(void **context, uintptr_t b, uintptr_t c, uintptr_t d, uintptr_t e)
{
	const int status = DRIVER(create)(context, b, c, d, e);
	int device;

	if (!status && !CU(cuCtxGetDevice, &device) && grants_forbid(device))
		return CU(cuCtxDestroy_v2, *context) ?: INVALID_DEVICE;
	if (!status && owning() && !CU(cuCtxGetDevice, &device))
		allocations_meet(device);
	LOCKED(&books);
	if (!status && !context_is_created(*context)) {
		struct span *span = enough(malloc(sizeof(*span)));

		*span = (struct span){ (uintptr_t)*context, 1 };
		table_add(&created, span);
	}
	return status;
}

/* The books go first, since the driver may give the context's address to another thread at once. */
static int destroy(void *context)
{
	typeof(&destroy) driver = DRIVER(destroy);
	struct span *span;

	if (owning() && context_is_created(context)) {
		contexts_synchronise();
		allocations_end(context, -1);
	}
	pthread_mutex_lock(&books);
	if ((span = table_find(&created, (uintptr_t)context, 1)))
		table_remove(&created, span);
	pthread_mutex_unlock(&books);
	free(span);
	return driver(context);
}

static int release_primary(int device)
{
	const int status = DRIVER(release_primary)(device);
	unsigned flags;
	int active;

	if (!status && owning() && !CU(cuDevicePrimaryCtxGetState, device, &flags, &active) && !active)
		allocations_end(NULL, device);
	return status;
}

static int reset_primary(int device)
{
	const int status = DRIVER(reset_primary)(device);

	if (!status && owning())
		allocations_end(NULL, device);
	return status;
}

const struct observer context_observers[] = {
	{ "cuCtxCreate", create },
	{ "cuCtxDestroy", destroy },
	{ "cuCtxDetach", destroy },
	{ "cuDevicePrimaryCtxRetain", retain_primary },
	{ "cuDevicePrimaryCtxRelease", release_primary },
	{ "cuDevicePrimaryCtxReset", reset_primary },
	{ 0 },
};

static void in_child(void)
{
	created = (struct table){ 0 };
}

__attribute__((constructor)) static void watch_forks(void)
{
	pthread_atfork(NULL, NULL, in_child);
}
