/* Libraries of kernels that are host functions, and graphs, which capture only those. */
#include "driver.h"

enum { GRAPH_NODE = 4, MOST_NODES = 64 };

struct node { void (*function)(void *); void *argument; };
struct graph { int count; struct node nodes[MOST_NODES]; };
struct configuration { unsigned shape[7]; void *stream; };

static struct capture { void *stream; struct graph *graph; struct capture *next; } *captures;
/* As in the real driver, the next graph has the handle of the last one that was freed. */
static struct graph *freed;

static struct graph *copy_of(const struct graph *graph)
{
	struct graph *copy = freed ?: malloc(sizeof *copy);

	freed = NULL;
	*copy = graph ? *graph : (struct graph){ 0 };
	return copy;
}

static struct capture *capture_of(void *stream)
{
	EACH(capture, captures)
		if (capture->stream == stream)
			return capture;
	return NULL;
}

int graph_begin(void *stream)
{
	CALL;
	PUSH(captures, .stream = stream, .graph = copy_of(NULL));
	return OK;
}

int graph_end(void *stream, void **graph, bool spoilt)
{
	CALL;
	struct capture *capture = capture_of(stream);
	if (!capture)
		return ILLEGAL_STATE;
	*(spoilt ? (void **)&freed : graph) = capture->graph;
	REMOVE(captures, capture);
	return spoilt ? CAPTURE_INVALIDATED : OK;
}

ENTRY(cuStreamGetCaptureInfo_v2, void *stream, int *state, uint64_t *id, struct graph **graph)
{
	CALL;
	const struct capture *capture = capture_of(stream);
	if ((*state = !!capture) && graph)
		*graph = capture->graph;
	return id ? NOT_SUPPORTED : OK;
}

/* A library is its one kernel's function, by whatever name. */
ENTRY(cuLibraryGetKernel, struct node **kernel, void (*library)(void *), const char *name)
{
	*(*kernel = malloc(sizeof **kernel)) = (struct node){ library, NULL };
	return name ? OK : INVALID_VALUE;
}

ENTRY(cuKernelGetFunction, struct node **function, const struct node *kernel)
{
	*(*function = malloc(sizeof **function)) = *kernel;
	return OK;
}

ENTRY(cuLaunchKernelEx, const struct configuration *configuration, const struct node *kernel, void ***arguments)
{
	CALL_IN_CONTEXT;
	const struct capture *capture = capture_of(configuration->stream);
	if (capture)
		capture->graph->nodes[capture->graph->count++] = (struct node){ kernel->function, *arguments[0] };
	else
		enqueue(configuration->stream, kernel->function, *arguments[0]);
	return OK;
}

ENTRY(cuLaunchKernel_ptsz, const struct node *kernel, int x, int y, int z, int a, int b, int c, int shared, void *stream, void ***arguments)
{
	return cuLaunchKernelEx(&(struct configuration){ { x, y, z, a, b, c, shared }, stream ?: THREADS_STREAM }, kernel, arguments);
}

ENTRY(cuGraphCreate, struct graph **graph)
{
	CALL;
	return *graph = copy_of(NULL), OK;
}

ENTRY(cuGraphClone, struct graph **clone, const struct graph *graph)
{
	CALL;
	return *clone = copy_of(graph), OK;
}

ENTRY(cuGraphInstantiateWithFlags, struct graph **executable, const struct graph *graph)
{
	CALL;
	return *executable = copy_of(graph), OK;
}

ENTRY(cuGraphExecUpdate_v2, struct graph *executable, const struct graph *graph) { return *executable = *graph, OK; }

ENTRY(cuGraphDestroy, struct graph *graph)
{
	CALL;
	return freed = graph, OK;
}

/* A node's handle is its type. */
ENTRY(cuGraphAddChildGraphNode, uintptr_t *node, struct graph *graph, void *after, size_t count, const struct graph *child)
{
	for (int i = 0; i < child->count; i++)
		graph->nodes[graph->count++] = child->nodes[i];
	return *node = GRAPH_NODE, after || count ? NOT_SUPPORTED : OK;
}

ENTRY(cuGraphNodeGetType, uintptr_t node, int *type) { return *type = node, OK; }

ENTRY(cuGraphLaunch, const struct graph *executable, void *stream)
{
	CALL_IN_CONTEXT;
	for (int i = 0; i < executable->count; i++)
		enqueue(stream, executable->nodes[i].function, executable->nodes[i].argument);
	return OK;
}

ENTRY(cuMemHostGetDevicePointer_v2, uintptr_t *address, uintptr_t memory)
{
	CALL_IN_CONTEXT;
	return *address = memory, range_at(pinned, memory) ? OK : INVALID_VALUE;
}

static void clear_word(void *word) { *(_Atomic uint32_t *)word = 0; }

ENTRY(cuStreamWriteValue32_v2, void *stream, void *address, uint32_t value, unsigned flags)
{
	CALL_IN_CONTEXT;
	if (flags)
		return INVALID_VALUE;
	if (value || capture_of(stream) || !range_at(pinned, (uintptr_t)address))
		return NOT_SUPPORTED;
	enqueue(stream, clear_word, address);
	return OK;
}
