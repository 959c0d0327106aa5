#include "blocks.h"

#include <stdlib.h>
#include <sys/random.h>
#include <unistd.h>

#include "courier.h"
#include "descriptors.h"
#include "multicast.h"

/* The driver's handles are addresses or small numbers, so a call that we do not know refuses ours. */
#define HANDLE_TAG ((uint64_t)0x7253 << 48)

enum { HAS_GPUDIRECT_WITH_CUMEM = 110 };

pthread_mutex_t books = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
struct table blocks, mappings;

static uint64_t last_id;

/* From a random start, since another node or job has the same pids, and its IPC handles must open nothing here. */
uint64_t books_new_id(void)
{
	LOCKED(&books);
	if (!last_id && getrandom(&last_id, sizeof(last_id), 0))
		last_id = last_id >> 18 | (uint64_t)1 << 46;
	return ++last_id;
}

struct block *block_enter(uint64_t real)
{
	struct block *block = enough(malloc(sizeof(*block)));

	LOCKED(&books);
	courier_start();
	*block = (struct block){
		.span = { HANDLE_TAG | books_new_id(), 1 }, .holds = 1, .present = true, .real = real, .descriptor = -1
	};
	table_add(&blocks, &block->span);
	return block;
}

struct properties block_properties(int device)
{
	int gpudirect = 0;

	CU(cuDeviceGetAttribute, &gpudirect, HAS_GPUDIRECT_WITH_CUMEM, device);
	return (struct properties){ .type = PINNED, .location = { ON_DEVICE, device }, .gpudirect = gpudirect };
}

int block_create_real(uint64_t *real, size_t size, const struct properties *properties)
{
	struct properties exportable = *properties;

	exportable.handle_types |= BY_DESCRIPTOR;
	return CU(cuMemCreate, real, size, &exportable, 0);
}

int block_create(struct block **block, size_t size, const struct properties *properties)
{
	uint64_t real;
	int status = block_create_real(&real, size, properties);

	if (status == OUT_OF_MEMORY && owning_make_room())
		status = block_create_real(&real, size, properties);
	if (status)
		return status;
	LOCKED(&books);
	*block = block_enter(real);
	(*block)->size = size;
	(*block)->properties = *properties;
	(*block)->created = true;
	return 0;
}

int block_import(struct block **block, int descriptor)
{
	const int kept = descriptor_keep(descriptor);
	uint64_t real;
	const int status = kept < 0 ? OPERATING_SYSTEM :
				      CU(cuMemImportFromShareableHandle, &real, descriptor, BY_DESCRIPTOR);

	if (status) {
		descriptor_close(kept);
		return status;
	}
	LOCKED(&books);
	*block = block_enter(real);
	(*block)->descriptor = kept;
	if (descriptor_is_multicast(descriptor))
		multicast_attach(*block);
	else
		CU(cuMemGetAllocationPropertiesFromHandle, &(*block)->properties, real);
	return 0;
}

uint64_t block_hand_out(struct block *block)
{
	LOCKED(&books);
	block->handles++;
	return block->span.first;
}

struct block *block_of(uint64_t handle)
{
	LOCKED(&books);
	return table_find(&blocks, handle, 1);
}

int block_export(struct block *block)
{
	int exported, status;

	LOCKED(&books);
	if (block->descriptor >= 0)
		return 0;
	if ((status = CU(cuMemExportToShareableHandle, &exported, block->real, BY_DESCRIPTOR, 0)))
		return status;
	block->descriptor = descriptor_keep(exported);
	close(exported);
	return block->descriptor < 0 ? OPERATING_SYSTEM : 0;
}

int block_drop_real(struct block *block)
{
	const int status = block->present ? CU(cuMemRelease, block->real) : 0;

	if (status)
		return status;
	block->present = false;
	block->claimed |= descriptor_is_claimed(block->descriptor);
	descriptor_close(block->descriptor);
	block->descriptor = -1;
	return 0;
}

void block_hold(struct block *block)
{
	LOCKED(&books);
	block->holds++;
}

void block_let_go(struct block *block)
{
	LOCKED(&books);
	if (--block->holds)
		return;
	table_remove(&blocks, &block->span);
	if (block_drop_real(block)) /* the driver is shutting down */
		descriptor_close(block->descriptor);
	multicast_detach(block);
	free(block);
}

/* Not under the lock: the mapping of a multicast object waits for other processes. */
int mapping_make(uintptr_t address, size_t size, size_t offset, struct block *block, struct mapping **made)
{
	const int status = CU(cuMemMap, address, size, offset, block->real, 0);
	struct mapping *mapping;

	if (status)
		return status;
	mapping = enough(malloc(sizeof(*mapping)));
	*mapping = (struct mapping){
		.span = { address, size }, .block = block, .offset = offset, .id = books_new_id(), .present = true
	};
	LOCKED(&books);
	block->holds++;
	if (block->size < offset + size)
		block->size = offset + size;
	table_add(&mappings, &mapping->span);
	if (made)
		*made = mapping;
	return 0;
}

/* Access is set for each location by itself, so a call leaves the other locations as they were. */
static void merge(struct mapping *mapping, struct access access)
{
	unsigned at = 0;

	while (at < mapping->access_count && (mapping->access[at].location.type != access.location.type ||
					      mapping->access[at].location.id != access.location.id))
		at++;
	if (at == mapping->access_count)
		mapping->access = enough(realloc(mapping->access, ++mapping->access_count * sizeof(access)));
	mapping->access[at] = access;
	if (!access.flags)
		mapping->access[at] = mapping->access[--mapping->access_count];
}

int mappings_allow(uintptr_t address, size_t size, const struct access *access, size_t count)
{
	const int status = CU(cuMemSetAccess, address, size, access, count);
	const uintptr_t end = address + size;
	struct mapping *mapping;

	LOCKED(&books);
	for (; !status && address < end && (mapping = table_find(&mappings, address, end - address));
	     address = END(mapping))
		for (size_t i = 0; i < count; i++)
			merge(mapping, access[i]);
	return status;
}

void mappings_forget(uintptr_t address, size_t size)
{
	LOCKED(&books);
	for (struct mapping *mapping; (mapping = table_find(&mappings, address, size));) {
		table_remove(&mappings, &mapping->span);
		block_let_go(mapping->block);
		free(mapping->access);
		free(mapping);
	}
}

static void before_fork(void)
{
	pthread_mutex_lock(&books);
}

static void after_fork(void)
{
	pthread_mutex_unlock(&books);
}

/* A child cannot use its parent's GPU memory, and its copies of the descriptors would keep that alive. */
static void in_child(void)
{
	FOR_EACH(struct block, block, &blocks)
		descriptor_close(block->descriptor);
	blocks = mappings = (struct table){ 0 };
	last_id = 0;
	books = (pthread_mutex_t)PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
}

__attribute__((constructor)) static void watch_forks(void)
{
	pthread_atfork(before_fork, after_fork, in_child);
}
