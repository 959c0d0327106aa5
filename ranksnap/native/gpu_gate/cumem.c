/* The job's own cuMem calls. A handle that is not ours belongs to memory that was left to the driver. */
#include <fcntl.h>

#include "allocations.h"
#include "descriptors.h"
#include "pools.h"

/* Host memory that cannot be shared is no trouble to the driver, and the processor may be using it. */
static bool can_own(size_t size, const struct properties *properties, uint64_t flags)
{
	enum { FOR_SPARSE_ARRAYS = 1 };

	if (!owning() || !properties || flags)
		return false;
	if (properties->location.type != ON_DEVICE && !properties->handle_types)
		return false;
	if (size % GRANULE || properties->type != PINNED || properties->usage & FOR_SPARSE_ARRAYS) {
		owning_missed("it is cuMem memory of an unusual kind");
		return false;
	}
	return properties->location.type != ON_DEVICE || owning_on(properties->location.id);
}

static int create(uint64_t *handle, size_t size, const struct properties *properties, uint64_t flags)
{
	typeof(&create) beneath = BENEATH(create);
	struct block *block;
	int status;

	if (!handle || !can_own(size, properties, flags))
		return beneath(handle, size, properties, flags);
	if ((status = block_create(&block, size, properties)) == OUT_OF_MEMORY && allocations_free_doomed())
		status = block_create(&block, size, properties);
	if (status == OUT_OF_MEMORY && properties->location.type == ON_DEVICE &&
	    pools_give_back(properties->location.id, size))
		status = block_create(&block, size, properties);
	if (!status)
		*handle = block_hand_out(block);
	else if (status != OUT_OF_MEMORY && !(status = beneath(handle, size, properties, flags)))
		owning_missed("the driver cannot export it");
	return status;
}

static int release(uint64_t handle)
{
	struct block *block = block_of(handle);

	if (!block)
		return BENEATH(release)(handle);
	LOCKED(&books);
	if (!block->handles)
		return INVALID_VALUE;
	block->handles--;
	block_let_go(block);
	return 0;
}

static int map(uintptr_t address, size_t size, size_t offset, uint64_t handle, uint64_t flags)
{
	struct block *block = block_of(handle);

	if (!block)
		return BENEATH(map)(address, size, offset, handle, flags);
	return flags ? INVALID_VALUE : mapping_make(address, size, offset, block, NULL);
}

static int unmap(uintptr_t address, size_t size)
{
	const int status = BENEATH(unmap)(address, size);

	if (!status)
		mappings_forget(address, size);
	return status;
}

static int retain(uint64_t *handle, uintptr_t address)
{
	struct mapping *mapping;
	int status = NOT_FOUND;

	pthread_mutex_lock(&books);
	if ((mapping = table_find(&mappings, address, 1)) && !(status = mapping->disguised ? INVALID_VALUE : 0)) {
		block_hold(mapping->block);
		*handle = block_hand_out(mapping->block);
	}
	pthread_mutex_unlock(&books);
	return mapping ? status : BENEATH(retain)(handle, address);
}

static int get_properties(struct properties *properties, uint64_t handle)
{
	const struct block *block = block_of(handle);

	if (!block || block->multicast || !properties)
		return DRIVER(get_properties)(properties, block ? block->real : handle);
	*properties = block->properties;
	return 0;
}

static int export(void *shareable, uint64_t handle, int type, uint64_t flags)
{
	struct block *block = block_of(handle);
	int status;

	if (!block)
		return BENEATH(export)(shareable, handle, type, flags);
	if (!shareable || flags || !block->created || !(block->properties.handle_types & type))
		return INVALID_VALUE;
	LOCKED(&books);
	if (type != BY_DESCRIPTOR) {
		block->escaped |= !(status = CU(cuMemExportToShareableHandle, shareable, block->real, type, 0));
		return status;
	}
	if ((status = block_export(block)))
		return status;
	descriptor_mark(block->descriptor, block->multicast);
	block->exported = true;
	return (*(int *)shareable = fcntl(block->descriptor, F_DUPFD_CLOEXEC, 0)) < 0 ? OPERATING_SYSTEM : 0;
}

/* What comes from outside the job cannot be carried. sharing.c notes it. */
static int import(uint64_t *handle, uintptr_t shareable, int type)
{
	struct block *block;
	int status;

	if (!handle || type != BY_DESCRIPTOR || !owning() || !descriptor_is_marked(shareable))
		return BENEATH(import)(handle, shareable, type);
	if ((status = block_import(&block, shareable)))
		return status;
	descriptor_claim(shareable);
	*handle = block_hand_out(block);
	return 0;
}

const struct observer cumem_observers[] = {
	{ "cuMemCreate", create },
	{ "cuMemRelease", release },
	{ "cuMemMap", map },
	{ "cuMemUnmap", unmap },
	{ "cuMemSetAccess", mappings_allow },
	{ "cuMemRetainAllocationHandle", retain },
	{ "cuMemGetAllocationPropertiesFromHandle", get_properties },
	{ "cuMemExportToShareableHandle", export },
	{ "cuMemImportFromShareableHandle", import },
	{ 0 },
};
