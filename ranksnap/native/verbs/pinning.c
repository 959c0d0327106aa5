/*
 * Registration caches keep regions whose memory has been freed. Registering one again fails just as it does
 * for memory that is in use and cannot be pinned, so these tell the two apart. None of it asks the CUDA
 * driver, whose calls wait while the GPU is locked.
 */
#include <sys/mman.h>
#include <unistd.h>

#include "checkpoint.h"

#define FOR_EACH_GPU_REGION(mr)                        \
	FOR_EACH_CONTEXT(context)                      \
		FOR_EACH(struct mr, mr, &context->mrs) \
			if (mr->on_gpu && mr->real)

/*
 * Tries a second registration. Running out of room for one says nothing about the memory. A dma-buf would take a
 * call of the driver, so that one is judged when it is exported again.
 */
static bool is_unpinnable(const struct mr *mr)
{
	struct ibv_mr *second = mr->is_dmabuf ? fail(0) : mr_register_real(mr);

	if (second)
		REAL(ibv_dereg_mr)(second);
	return !second && errno == EFAULT;
}

/* For preflight, when the GPU is not locked. */
void gpu_memory_note_freed(void)
{
	FOR_EACH_GPU_REGION(mr)
		mr->freed = is_unpinnable(mr);
}

/* Memory may have been freed since preflight. If any region can be pinned, that is why another cannot. */
static bool lock_may_prevent_pinning(void)
{
	bool any_pins = false, any_ceased = false;

	FOR_EACH_GPU_REGION(mr) {
		mr->unpinnable = is_unpinnable(mr);
		any_pins |= !mr->unpinnable && !mr->is_dmabuf;
		any_ceased |= mr->unpinnable && !mr->freed;
	}
	return any_ceased && !any_pins;
}

enum control_status gpu_memory_deregister(bool *any, struct control_text *why)
{
	if (lock_may_prevent_pinning()) {
		control_printf(why, "its GPU memory could not be registered again while the GPU is locked, so it was "
				    "not deregistered. If this repeats, turn GPUDirect off");
		return CONTROL_BUSY;
	}
	FOR_EACH_GPU_REGION(mr) {
		const int error = REAL(ibv_dereg_mr)(mr->real);

		if (error) {
			control_printf(why, "cannot deregister GPU memory: %s", strerror(error));
			return CONTROL_FAILED;
		}
		mr->real = NULL;
		mr->freed = mr->unpinnable;
		mr->missing = *any = true;
	}
	return dmabufs_park(any, why) ? CONTROL_OK : CONTROL_FAILED;
}

/* Host memory is still there if the processor may use all of it as the device would. */
bool mr_was_freed(const struct mr *mr)
{
	const size_t into_page = (uintptr_t)mr->pub.addr % getpagesize();

	if (mr->on_gpu)
		return mr->freed;
	return madvise((char *)mr->pub.addr - into_page, mr->pub.length + into_page,
		       mr->access & IBV_ACCESS_LOCAL_WRITE ? MADV_POPULATE_WRITE : MADV_POPULATE_READ);
}
