/*
 * Memory comes back from a checkpoint as an import. The NIC cannot register an import, and it has only those
 * properties that the holder gave it. So such a block is created anew, and its contents are copied over.
 */
#include "renewal.h"

#include <sys/mman.h>

#include "contexts.h"

struct renewal {
	struct block *block;
	size_t host_bytes;
	int status;
};

static int open_window(const struct block *block, uint64_t real, uintptr_t *address)
{
	const struct access access = { block->properties.location, READ_WRITE };
	int status = CU(cuMemAddressReserve, address, block->size, 0, 0, 0);

	if (status)
		return status;
	if (!(status = CU(cuMemMap, *address, block->size, 0, real, 0)) &&
	    (status = CU(cuMemSetAccess, *address, block->size, &access, 1)))
		CU(cuMemUnmap, *address, block->size);
	if (status)
		CU(cuMemAddressFree, *address, block->size);
	return status;
}

static void close_window(const struct block *block, uintptr_t address)
{
	CU(cuMemUnmap, address, block->size);
	CU(cuMemAddressFree, address, block->size);
}

/* Copies the block's contents, from wherever they are. */
static int copy_to(const struct block *block, uintptr_t to)
{
	uintptr_t from = (uintptr_t)block->on_host;
	int status = block->present ? open_window(block, block->real, &from) : 0;

	if (status)
		return status;
	status = CU(cuMemcpy, to, from, block->size) ?: CU(cuCtxSynchronize);
	if (block->present)
		close_window(block, from);
	return status;
}

static void leave_host(struct block *block)
{
	if (block->on_host)
		munmap(block->on_host, block->size);
	block->on_host = NULL;
}

static int move_to_host(struct block *block)
{
	void *host = mmap(NULL, block->size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	int status;

	if (host == MAP_FAILED)
		return OUT_OF_MEMORY;
	madvise(block->on_host = host, block->size, MADV_HUGEPAGE);
	if ((status = copy_to(block, (uintptr_t)host) ?: block_drop_real(block)))
		leave_host(block);
	return status;
}

static int replace(struct block *block, size_t host_bytes)
{
	uintptr_t window;
	uint64_t fresh;
	int status = block_create_real(&fresh, block->size, &block->properties);

	if (status == OUT_OF_MEMORY && block->present) {
		if (block->size > host_bytes)
			return 0;
		status = move_to_host(block) ?: block_create_real(&fresh, block->size, &block->properties);
	}
	if (status)
		return status;
	if (!(status = open_window(block, fresh, &window))) {
		status = copy_to(block, window);
		close_window(block, window);
	}
	if ((status = status ?: block_drop_real(block))) {
		CU(cuMemRelease, fresh);
		return status;
	}
	leave_host(block);
	block->real = fresh;
	block->present = true;
	block->borrowed = false;
	return 0;
}

static bool try_in(void *context, int device, void *argument)
{
	struct renewal *renewal = argument;

	if (!context || device != renewal->block->properties.location.id)
		return true;
	renewal->status = replace(renewal->block, renewal->host_bytes);
	return false;
}

/* A process with no context on the block's device can neither copy it nor have registered it. */
int renew(struct block *block, size_t host_bytes)
{
	struct renewal renewal = { block, host_bytes, 0 };

	if (block->borrowed)
		contexts_visit(try_in, &renewal);
	return block->present ? 0 : renewal.status;
}
