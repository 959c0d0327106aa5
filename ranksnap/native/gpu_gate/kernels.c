/*
 * Knows NCCL's kernels by their names, which survive static linking and stripping because the driver looks
 * kernels up by them. A launch of any other kernel costs one load from a table.
 */
#include <string.h>

#include "entries.h"
#include "graphs.h"
#include "launches.h"

#define SLOTS 16384 /* NCCL has a few hundred kernels, each with a handle for each GPU */

static const char *const signs[] = {
	"ncclDevKernel", "ncclKernel", "ncclSym",
	"ncclDevComm", /* in the mangled name of any kernel that is given a communicator of NCCL's device API */
	/* vLLM and PyTorch's symmetric memory use these in NCCL's place, and they wait for peers in the same way. */
	"cross_device_reduce", "_shot_all_reduce", "multimem_",
	NULL,
};

/* Only NCCL's handles are added. None is removed, but the driver may give it to another kernel. */
static _Atomic uintptr_t handles[SLOTS];
static atomic_bool is_nccls[SLOTS];
static atomic_uint used;

static size_t slot_of(uintptr_t handle)
{
	size_t slot = (handle * 0x9e3779b97f4a7c15 >> 32) % SLOTS;

	while (handles[slot] && handles[slot] != handle)
		slot = (slot + 1) % SLOTS;
	return slot;
}

static bool is_nccl(uintptr_t handle)
{
	return used && is_nccls[slot_of(handle)];
}

static void classify(uintptr_t handle, bool nccl)
{
	size_t slot;

	while (handle && handles[slot = slot_of(handle)] != handle) {
		if (!nccl || used >= SLOTS / 2)
			return;
		used += atomic_compare_exchange_strong(&handles[slot], &(uintptr_t){ 0 }, handle);
	}
	if (handle)
		is_nccls[slot] = nccl;
}

static int get_by_name(uintptr_t *handle, void *module, const char *name)
{
	const int status = DRIVER(get_by_name)(handle, module, name);
	const char *const *sign = signs;

	if (status)
		return status;
	while (*sign && !strstr(name, *sign))
		sign++;
	classify(*handle, *sign);
	return 0;
}

static int get_function(uintptr_t *function, uintptr_t kernel)
{
	const int status = DRIVER(get_function)(function, kernel);

	if (!status)
		classify(*function, is_nccl(kernel));
	return status;
}

/* Whether the launch must go through the cut. One that is only captured does so when its graph is replayed. */
static bool is_step(uintptr_t kernel, void *stream)
{
	return is_nccl(kernel) && !launch_is_counted() && !graphs_note_uncounted(stream);
}

#define SHAPE x, y, z, block_x, block_y, block_z, shared

static int launch_kernel(uintptr_t kernel, unsigned x, unsigned y, unsigned z, unsigned block_x, unsigned block_y,
			 unsigned block_z, unsigned shared, void *stream, void **arguments, void **extra)
{
	typeof(&launch_kernel) driver = DRIVER(launch_kernel);

	if (is_step(kernel, stream)) {
		const struct launch launch = { .uncounted = true, .stream = stream };

		launch_begin(&launch);
		return launch_end(&launch, driver(kernel, SHAPE, stream, arguments, extra));
	}
	return driver(kernel, SHAPE, stream, arguments, extra);
}

struct configuration {
	unsigned shape[7];
	void *stream;
};

static int launch_configured(const struct configuration *configuration, uintptr_t kernel, void **arguments, void **extra)
{
	typeof(&launch_configured) driver = DRIVER(launch_configured);

	if (configuration && is_step(kernel, configuration->stream)) {
		const struct launch launch = { .uncounted = true, .stream = configuration->stream };

		launch_begin(&launch);
		return launch_end(&launch, driver(configuration, kernel, arguments, extra));
	}
	return driver(configuration, kernel, arguments, extra);
}

const struct observer kernel_observers[] = {
	{ "cuModuleGetFunction", get_by_name },
	{ "cuLibraryGetKernel", get_by_name },
	{ "cuKernelGetFunction", get_function },
	{ "cuLaunchKernel", launch_kernel },
	{ "cuLaunchKernelEx", launch_configured },
	{ 0 },
};
