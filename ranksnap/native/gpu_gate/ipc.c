/* An IPC handle of ours names a process and its block. Whoever opens it asks that process for the descriptor. */
#include <string.h>
#include <unistd.h>

#include "allocations.h"
#include "courier.h"

#define MAGIC "ranksnap ipc 1"

struct ticket {
	char magic[16];
	int64_t owner;
	uint64_t id, block, block_size, offset, size;
};

_Static_assert(sizeof(struct ticket) == sizeof(struct ipc_handle), "it takes the handle's place");

/* So that two threads which open one handle get one address. */
static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;

/* NOT_FOUND if the address is not ours. */
static int write_ticket(struct ipc_handle *handle, uintptr_t address)
{
	const struct allocation *allocation;
	struct block *block;

	LOCKED(&books);
	if (!handle || !(allocation = table_find(&allocations, address, 1)))
		return NOT_FOUND;
	if (allocation->opens)
		return INVALID_VALUE;
	block = allocation->mapping->block;
	block->exported = block->claimed = true; /* no process outside the job could open it */
	memcpy(handle,
	       &(struct ticket){ MAGIC, getpid(), allocation->id, block->span.first, block->size,
				 allocation->span.first - allocation->mapping->span.first, allocation->span.size },
	       sizeof(*handle));
	return block_export(block);
}

static int get_handle(struct ipc_handle *handle, uintptr_t address)
{
	typeof(&get_handle) beneath = BENEATH(get_handle);
	const int status = write_ticket(handle, address);

	return status == NOT_FOUND ? beneath(handle, address) : status;
}

static struct allocation *already_open(const struct ticket *ticket, const void *context)
{
	LOCKED(&books);
	FOR_EACH(struct allocation, allocation, &allocations)
		if (allocation->opens && allocation->owner == ticket->owner && allocation->owners_id == ticket->id &&
		    allocation->mapping->context == context)
			return allocation;
	return NULL;
}

static int open_first(const struct ticket *ticket, struct allocation **allocation)
{
	const int descriptor = courier_borrow(ticket->owner, ticket->block);
	struct block *block;
	int status;

	if (descriptor < 0)
		return INVALID_HANDLE;
	status = block_import(&block, descriptor);
	close(descriptor);
	if (status)
		return status;
	block->size = ticket->block_size;
	if (!(status = allocation_place(block, ticket->offset, ticket->size, allocation))) {
		(*allocation)->owner = ticket->owner;
		(*allocation)->owners_id = ticket->id;
	}
	block_let_go(block);
	return status;
}

static int open_handle(uintptr_t *address, struct ipc_handle handle, unsigned flags)
{
	struct allocation *allocation;
	struct ticket ticket;
	void *context = NULL;
	int status = 0;

	memcpy(&ticket, &handle, sizeof(ticket));
	if (!address || memcmp(ticket.magic, MAGIC, sizeof(MAGIC)))
		return BENEATH(open_handle)(address, handle, flags);
	if (ticket.owner == getpid() || CU(cuCtxGetCurrent, &context) || !context)
		return INVALID_CONTEXT;
	LOCKED(&turn);
	if ((allocation = already_open(&ticket, context)) || !(status = open_first(&ticket, &allocation))) {
		allocation->opens++;
		*address = allocation->span.first;
	}
	return status;
}

static int close_handle(uintptr_t address, uintptr_t unused)
{
	struct allocation *allocation = allocation_at(address);
	unsigned before;

	if (!allocation)
		return BENEATH(close_handle)(address, unused);
	pthread_mutex_lock(&turn);
	if ((before = allocation->opens))
		allocation->opens--;
	pthread_mutex_unlock(&turn);
	return !before ? INVALID_VALUE : before == 1 ? allocation_free(allocation) : 0;
}

const struct observer ipc_observers[] = {
	{ "cuIpcGetMemHandle", get_handle },
	{ "cuIpcOpenMemHandle", open_handle },
	{ "cuIpcCloseMemHandle", close_handle },
	{ 0 },
};
