/*
 * The driver cannot checkpoint a process that has used one of its interprocess events, so it never sees one. The
 * job gets an ordinary event and a cell (ipc_cells.h). Each record takes another cell, which a callback in the
 * stream gives up, and the event's cell names the latest. Other processes wait for that on the host. The callback
 * is in its stream before anyone can wait for it, so such a wait ends in a drain, as one for a stream does.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "captures.h"
#include "ipc_cells.h"
#include "pools.h"

#define MAGIC "ranksnap event 1"

enum { BLOCKING = 1, WITHOUT_TIMING = 2, INTERPROCESS = 4 };
enum { AS_GRAPH_NODE = 1 };

struct ticket {
	char magic[48];
	uint64_t table, cell;
};

_Static_assert(sizeof(struct ticket) == sizeof(struct ipc_handle), "it takes the handle's place");

struct event {
	struct span span; /* `first` is the driver's event */
	uint64_t cell;
	uint64_t recorded; /* the record for which the driver's event stands */
	bool opened;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct table events;
/* All that a process without such events pays for. */
static atomic_bool any;

static void enter(void *handle, uint64_t cell, bool opened)
{
	struct event *event = enough(malloc(sizeof(*event)));

	*event = (struct event){ .span = { (uintptr_t)handle, 1 }, .cell = cell, .opened = opened };
	LOCKED(&lock);
	table_add(&events, &event->span);
	any = true;
}

static void forget(void *handle)
{
	struct event *event;

	LOCKED(&lock);
	if (!(event = table_find(&events, (uintptr_t)handle, 1)))
		return;
	table_remove(&events, &event->span);
	if (!event->opened)
		cell_give_up(event->cell);
	free(event);
}

static struct event *look_up(void *handle)
{
	LOCKED(&lock);
	return table_find(&events, (uintptr_t)handle, 1);
}

static inline struct event *find(void *handle)
{
	return any ? look_up(handle) : NULL;
}

/* An event that ended with its context is still in the table when its address comes again. */
static int create_plain(void **handle, unsigned flags)
{
	const int status = CU(cuEventCreate, handle, flags);

	if (!status && any)
		forget(*handle);
	return status;
}

static int create(void **handle, unsigned flags)
{
	uint64_t cell;
	int status;

	if ((flags & ~BLOCKING) != (INTERPROCESS | WITHOUT_TIMING) || !owning() || !cells_open())
		return create_plain(handle, flags);
	if (!(cell = cell_take()))
		return OUT_OF_MEMORY;
	if ((status = create_plain(handle, flags & ~INTERPROCESS)))
		cell_give_up(cell);
	else
		enter(*handle, cell, false);
	return status;
}

static int destroy(void *handle)
{
	if (any)
		forget(handle);
	return BENEATH(destroy)(handle);
}

static int get_handle(struct ipc_handle *shareable, void *handle)
{
	const struct event *event = find(handle);

	if (!event || !shareable)
		return BENEATH(get_handle)(shareable, handle);
	memcpy(shareable, &(struct ticket){ MAGIC, cells_open(), event->cell }, sizeof(*shareable));
	return 0;
}

static int open_handle(void **handle, struct ipc_handle shareable)
{
	struct ticket ticket;
	int status;

	memcpy(&ticket, &shareable, sizeof(ticket));
	if (memcmp(ticket.magic, MAGIC, sizeof(MAGIC)))
		return BENEATH(open_handle)(handle, shareable);
	if (!ticket.table || ticket.table != cells_open())
		return INVALID_HANDLE;
	if (!(status = create_plain(handle, WITHOUT_TIMING)))
		enter(*handle, ticket.cell, true);
	return status;
}

/* To go on would let the processes lose their order without a sign. */
static int refuse(void)
{
	static atomic_bool told;

	if (!atomic_exchange(&told, true))
		fputs("ranksnap: an interprocess CUDA event cannot be a node of a graph, or be recorded for a whole "
		      "context. Set own_gpu_memory to false to run this job. See docs/gpu-streams.md.\n", stderr);
	return NOT_SUPPORTED;
}

/* Unlike a host function, a callback also runs after a fault on the GPU, so nobody is left waiting. */
static void reached(void *stream, int status, void *cell)
{
	(void)stream, (void)status;
	cell_give_up((uintptr_t)cell);
}

/* The callback goes first, so that whoever has seen the driver's event complete may tell another process so. */
static int record_shared(struct event *event, void *stream, unsigned flags)
{
	typeof(int(uintptr_t, void *, unsigned)) *driver = gate_self->entry->function;
	void *const meant = entry_stream(stream);
	uint64_t cell;
	int status;

	if (stream_is_captured(meant)) {
		if (flags & AS_GRAPH_NODE)
			return refuse();
		event->recorded = cell_value(event->cell); /* it only joins streams of the capture */
		return driver(event->span.first, stream, flags);
	}
	if (!(cell = cell_take()))
		return OUT_OF_MEMORY;
	if ((status = CU(cuStreamAddCallback, meant, reached, (void *)cell, 0)))
		cell_give_up(cell);
	else if (!(status = driver(event->span.first, stream, flags)))
		cell_set_value(event->cell, event->recorded = cell);
	return status;
}

static int record(void *handle, void *stream)
{
	struct event *event = find(handle);

	return event ? record_shared(event, stream, 0) : DRIVER(record)(handle, stream);
}

static int record_with_flags(void *handle, void *stream, unsigned flags)
{
	struct event *event = find(handle);

	return event ? record_shared(event, stream, flags) : DRIVER(record_with_flags)(handle, stream, flags);
}

static int query(void *handle)
{
	const struct event *event = find(handle);
	int status;

	if (!event)
		return DRIVER(query)(handle);
	if ((status = DRIVER(query)(handle)) && status != NOT_READY)
		return status;
	return cell_is_taken(cell_value(event->cell)) ? NOT_READY : 0;
}

/* Waits for the latest record, unless the driver's event stands for it. */
static bool awaited_here(const struct event *event)
{
	const uint64_t latest = cell_value(event->cell);

	if (latest == event->recorded)
		return false;
	cell_await(latest);
	return true;
}

static int synchronise(void *handle)
{
	const struct event *event = find(handle);

	return pools_synchronised(event && awaited_here(event) ? 0 : DRIVER(synchronise)(handle));
}

static int wait_in_stream(void *stream, void *handle, unsigned flags)
{
	const struct event *event = find(handle);

	if (event && flags & AS_GRAPH_NODE)
		return refuse();
	return event && awaited_here(event) ? 0 : DRIVER(wait_in_stream)(stream, handle, flags);
}

static int wait_in_context(void *context, void *handle)
{
	const struct event *event = find(handle);

	return event && awaited_here(event) ? 0 : DRIVER(wait_in_context)(context, handle);
}

static int refuse_second(void *first, void *handle)
{
	return find(handle) ? refuse() : DRIVER(refuse_second)(first, handle);
}

static int refuse_third(void *first, void *second, void *handle)
{
	return find(handle) ? refuse() : DRIVER(refuse_third)(first, second, handle);
}

static int refuse_node(void *node, void *graph, void *before, size_t count, void *handle)
{
	return find(handle) ? refuse() : DRIVER(refuse_node)(node, graph, before, count, handle);
}

const struct observer ipc_event_observers[] = {
	{ "cuEventCreate", create },
	{ "cuEventDestroy", destroy },
	{ "cuIpcGetEventHandle", get_handle },
	{ "cuIpcOpenEventHandle", open_handle },
	{ "cuEventRecord", record },
	{ "cuEventRecordWithFlags", record_with_flags },
	{ "cuEventQuery", query },
	{ "cuEventSynchronize", synchronise },
	{ "cuStreamWaitEvent", wait_in_stream },
	{ "cuCtxWaitEvent", wait_in_context },
	{ "cuGreenCtxWaitEvent", wait_in_context },
	{ "cuCtxRecordEvent", refuse_second },
	{ "cuGreenCtxRecordEvent", refuse_second },
	{ "cuGraphAddEventRecordNode", refuse_node },
	{ "cuGraphAddEventWaitNode", refuse_node },
	{ "cuGraphEventRecordNodeSetEvent", refuse_second },
	{ "cuGraphEventWaitNodeSetEvent", refuse_second },
	{ "cuGraphExecEventRecordNodeSetEvent", refuse_third },
	{ "cuGraphExecEventWaitNodeSetEvent", refuse_third },
	{ 0 },
};

static void in_child(void)
{
	pthread_mutex_init(&lock, NULL);
	events = (struct table){ 0 };
	any = false;
}

__attribute__((constructor)) static void watch_forks(void)
{
	pthread_atfork(NULL, NULL, in_child);
}
