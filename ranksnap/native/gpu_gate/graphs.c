#include "graphs.h"

#include <pthread.h>
#include <search.h>
#include <stdlib.h>

#include "calls.h"
#include "captures.h"
#include "launches.h"
#include "loaded.h"
#include "table.h"

enum { CAPTURING = 1, CHILD_GRAPH = 4, CONDITIONAL = 13 };

int cuStreamGetCaptureInfo_v2(void *stream, int *state, uint64_t *id, void **graph, void *last_nodes, size_t *count);
int cuGraphNodeGetType(void *node, int *type);

/* Or an executable graph. One without NCCL work has no record. */
struct graph {
	const void *handle;
	struct work *works;
	size_t count;
	bool uncounted;
	bool nests; /* it runs other graphs, any number of times, so their work cannot be counted */
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *graphs;
static atomic_bool any_has_nccl;

static int compare(const void *a, const void *b)
{
	const void *left = ((const struct graph *)a)->handle, *right = ((const struct graph *)b)->handle;

	return (left > right) - (left < right);
}

static struct graph *find(const void *handle)
{
	struct graph **found = tfind(&(struct graph){ .handle = handle }, &graphs, compare);

	return found ? *found : NULL;
}

static struct graph *record(const void *handle)
{
	struct graph *graph = find(handle);

	if (!graph) {
		graph = enough(calloc(1, sizeof(*graph)));
		graph->handle = handle;
		enough(tsearch(graph, &graphs, compare));
	}
	return graph;
}

/* With no original, it forgets the handle. A new graph must: one whose capture failed was freed unseen. */
static void copy(const void *handle, const void *original)
{
	struct graph *graph, *source;

	LOCKED(&lock);
	if ((graph = find(handle))) {
		tdelete(graph, &graphs, compare);
		free(graph->works);
		free(graph);
	}
	if (!(source = find(original)))
		return;
	graph = record(handle);
	*graph = *source;
	graph->handle = handle;
	graph->works = enough(calloc(source->count + 1, sizeof(struct work)));
	for (size_t i = 0; i < source->count; i++)
		graph->works[i] = source->works[i];
}

/* Through the gate, since the collectives library asks from outside. Only a thread's own default stream is captured. */
static void *captured_into(void *stream)
{
	typeof(&cuStreamGetCaptureInfo_v2) ask;
	void *graph;
	int state;

	if (!captures_are_open() || !(ask = loaded_function(LIBCUDA, "cuStreamGetCaptureInfo_v2")))
		return NULL;
	return !ask(stream ?: (void *)THREADS_STREAM, &state, NULL, &graph, NULL, NULL) && state == CAPTURING ? graph : NULL;
}

void graphs_begin(void *stream)
{
	if (any_has_nccl)
		copy(captured_into(stream), NULL);
}

void ranksnap_gate_note(void *stream, const struct work *work)
{
	const void *handle = captured_into(stream);
	struct graph *graph;

	if (!handle)
		return;
	LOCKED(&lock);
	any_has_nccl = true;
	graph = record(handle);
	for (size_t i = 0; i < graph->count; i++) {
		struct work *like = &graph->works[i];

		if (like->comm == work->comm && like->operation == work->operation && like->peer == work->peer) {
			like->count += work->count;
			return;
		}
	}
	graph->works = enough(reallocarray(graph->works, graph->count + 1, sizeof(*work)));
	graph->works[graph->count++] = *work;
}

bool graphs_note_uncounted(void *stream)
{
	const void *handle = captured_into(stream);

	if (!handle)
		return false;
	LOCKED(&lock);
	any_has_nccl = true;
	return record(handle)->uncounted = true;
}

static int create(void **graph, unsigned flags)
{
	const int status = DRIVER(create)(graph, flags);

	if (!status)
		copy(*graph, NULL);
	return status;
}

/* A clone or an executable. The variants have up to five arguments, all in registers. */
static int derive(void **made, void *graph, uintptr_t c, uintptr_t d, uintptr_t e)
{
	const int status = DRIVER(derive)(made, graph, c, d, e);

	if (!status)
		copy(*made, graph);
	return status;
}

static int update(void *executable, void *graph, uintptr_t c, uintptr_t d)
{
	const int status = DRIVER(update)(executable, graph, c, d);

	if (!status)
		copy(executable, graph);
	return status;
}

/* First, because the driver may give the handle to another thread at once. */
static int destroy(void *graph)
{
	copy(graph, NULL);
	return DRIVER(destroy)(graph);
}

static int add_node(void **node, void *graph, uintptr_t c, uintptr_t d, uintptr_t e, uintptr_t f)
{
	const int status = DRIVER(add_node)(node, graph, c, d, e, f);
	int type;

	if (!status && !CU(cuGraphNodeGetType, *node, &type) && (type == CHILD_GRAPH || type == CONDITIONAL)) {
		LOCKED(&lock);
		record(graph)->nests = true;
	}
	return status;
}

/* The works stay where they are, since a graph may not be changed while it is being launched. */
static struct launch launch_of(const void *executable, void *stream)
{
	const struct graph *graph;

	LOCKED(&lock);
	if (!(graph = find(executable)))
		return (struct launch){ 0 };
	return (struct launch){ graph->works, graph->count, graph->uncounted || graph->nests, stream };
}

static int replay(void *executable, void *stream)
{
	typeof(&replay) driver = DRIVER(replay);
	const struct launch launch = any_has_nccl ? launch_of(executable, stream) : (struct launch){ 0 };

	if (!launch.count && !launch.uncounted)
		return driver(executable, stream);
	launch_begin(&launch);
	return launch_end(&launch, driver(executable, stream));
}

const struct observer graph_observers[] = {
	{ "cuGraphCreate", create },
	{ "cuGraphClone", derive },
	{ "cuGraphInstantiate", derive },
	{ "cuGraphInstantiateWithFlags", derive },
	{ "cuGraphInstantiateWithParams", derive },
	{ "cuGraphExecUpdate", update },
	{ "cuGraphDestroy", destroy },
	{ "cuGraphExecDestroy", destroy },
	{ "cuGraphAddChildGraphNode", add_node },
	{ "cuGraphAddNode", add_node },
	{ "cuGraphLaunch", replay },
	{ 0 },
};

static void in_child(void)
{
	pthread_mutex_init(&lock, NULL);
	graphs = NULL;
	any_has_nccl = false;
}

__attribute__((constructor)) static void watch_forks(void)
{
	pthread_atfork(NULL, NULL, in_child);
}
