/* Streams and events. A context's blocking streams share the queue of its default stream. */
#include "driver.h"

#include <signal.h>

enum { NON_BLOCKING = 1, LAST_DEFAULT_STREAM = 2, RELAXED = 2 };

struct work { void (*function)(void *); void *argument; uint64_t ticket; struct work *next; };
struct queue { struct context *context; struct work *first, *last; bool served; struct queue *next; };
struct stream { struct queue *queue; uint64_t id; };

static struct queue *queues;
static uint64_t tickets;
static bool spoilt;
static struct stream *captured;
static __thread int capture_mode;

void forget_streams(void) { queues = NULL; }

static struct stream *make_stream(struct queue *queue)
{
	static uint64_t made_so_far;
	struct stream *stream = malloc(sizeof *stream);

	stream->id = ++made_so_far;
	stream->queue = queue ?: PUSH(queues, .context = current_context());
	return stream;
}

static struct queue *queue_of(struct stream *stream)
{
	static __thread struct stream *threads_own;
	struct context *context = current_context();

	if ((uintptr_t)stream > LAST_DEFAULT_STREAM)
		return stream->queue;
	if (stream == THREADS_STREAM)
		return (threads_own = threads_own && threads_own->queue->context == context ? threads_own : make_stream(NULL))->queue;
	return (context->stream = context->stream ?: make_stream(NULL))->queue;
}

static int check_stream(struct stream *stream)
{
	return check_context((uintptr_t)stream > LAST_DEFAULT_STREAM ? stream->queue->context : current_context());
}

static void *serve(void *argument)
{
	struct queue *queue = argument;

	runs_a_stream = true;
	set_current_context(queue->context);
	pthread_mutex_lock(&mutex);
	for (;;) {
		while (!queue->first)
			pthread_cond_wait(&changed, &mutex);
		struct work *work = queue->first;
		pthread_mutex_unlock(&mutex);
		work->function(work->argument);
		pthread_mutex_lock(&mutex);
		queue->first = work->next;
		free(work);
		pthread_cond_broadcast(&changed);
	}
	return NULL;
}

void enqueue(void *stream, void (*function)(void *), void *argument)
{
	struct queue *queue = queue_of(stream);
	struct work *work = malloc(sizeof *work);

	*work = (struct work){ function, argument, ++tickets, NULL };
	*(queue->first ? &queue->last->next : &queue->first) = work;
	queue->last = work;
	if (!queue->served)
		start_thread(serve, queue, "fake-stream");
	queue->served = true;
	pthread_cond_broadcast(&changed);
}

/* An event stands for the work up to its ticket: of a queue, of a context, or with neither, of the process. */
static bool is_pending(struct event event)
{
	EACH(queue, queues)
		if (queue->first && queue->first->ticket <= event.ticket && (!event.queue || event.queue == queue) &&
		    (!event.context || event.context == queue->context))
			return true;
	return false;
}

static void await(struct event event)
{
	while (is_pending(event))
		pthread_cond_wait(&changed, &mutex);
}

static struct event end_of(struct stream *stream) { return (struct event){ .queue = queue_of(stream), .ticket = tickets }; }

bool any_work(void) { return is_pending((struct event){ .ticket = tickets }); }

/* A lock may take effect as the work ends. The call that waited must then not go on to use memory. */
static void await_in_call(struct event event)
{
	await(event);
	pthread_mutex_unlock(&mutex);
	enter();
}

void await_stream(void *stream) { await_in_call(end_of(stream)); }

void await_context(struct context *context) { await_in_call((struct event){ .context = context, .ticket = tickets }); }

ENTRY(cuCtxSynchronize, void)
{
	CALL_IN_CONTEXT;
	await((struct event){ .context = current_context(), .ticket = tickets });
	return OK;
}

ENTRY(cuStreamCreate, struct stream **stream, unsigned flags)
{
	CALL_IN_CONTEXT;
	*stream = make_stream(flags & NON_BLOCKING ? NULL : queue_of(NULL));
	return OK;
}

ENTRY(cuStreamDestroy_v2, struct stream *stream)
{
	CALL;
	return (uintptr_t)stream > LAST_DEFAULT_STREAM ? free(stream), OK : INVALID_HANDLE;
}

ENTRY(cuStreamGetCtx, struct stream *stream, struct context **context)
{
	CALL_IF(check_stream(stream));
	*context = queue_of(stream)->context;
	return OK;
}

ENTRY(cuStreamGetDevice, struct stream *stream, int *device)
{
	CALL_IF(check_stream(stream));
	*device = queue_of(stream)->context->device;
	return OK;
}

ENTRY(cuStreamGetId, struct stream *stream, uint64_t *id)
{
	CALL_IF(check_stream(stream));
	*id = (uintptr_t)stream > LAST_DEFAULT_STREAM ? stream->id : 0;
	return OK;
}

ENTRY(cuStreamSynchronize, struct stream *stream)
{
	CALL_IF(check_stream(stream));
	await(end_of(stream));
	return OK;
}

ENTRY(cuLaunchHostFunc, void *stream, void (*function)(void *), void *argument)
{
	CALL_IF(check_stream(stream));
	enqueue(stream, function, argument);
	return OK;
}

struct callback { void (*function)(void *stream, int status, void *argument); void *stream, *argument; };

static void call_back(void *pointer)
{
	const struct callback *callback = pointer;

	callback->function(callback->stream, OK, callback->argument);
	free(pointer);
}

ENTRY(cuStreamAddCallback, void *stream, void (*function)(void *, int, void *), void *argument)
{
	const struct callback callback = { function, stream, argument };

	return cuLaunchHostFunc(stream, call_back, memcpy(malloc(sizeof callback), &callback, sizeof callback));
}

/* As in the real driver, a query does not wait for the lock, and faults once the GPU's memory is gone. */
static int query(struct stream *stream, const struct event *event)
{
	const int held __attribute__((cleanup(leave))) = pthread_mutex_lock(&mutex);

	if (!initialised)
		return NOT_INITIALIZED;
	if (MAILBOX->state == CHECKPOINTED)
		raise(SIGSEGV);
	return (event ? OK : check_stream(stream)) ?: is_pending(event ? *event : end_of(stream)) ? NOT_READY : OK;
}

ENTRY(cuStreamQuery, struct stream *stream) { return query(stream, NULL); }

ENTRY(cuEventQuery, struct event *event)
{
	spoilt |= captured && capture_mode != RELAXED;
	return query(NULL, event);
}

/* It can be recorded only in the context that made it, and not after a reset of that. */
struct made_event { struct event event; struct context *home; unsigned ends; };

ENTRY(cuEventCreate, struct event **event, unsigned flags __attribute__((unused)))
{
	CALL_IN_CONTEXT;
	struct made_event *made = malloc(sizeof *made);
	*made = (struct made_event){ .home = current_context(), .ends = current_context()->ends };
	*event = &made->event;
	return OK;
}

ENTRY(cuEventDestroy_v2, struct event *event)
{
	CALL;
	return free(event), OK;
}

ENTRY(cuEventRecord, struct event *event, struct stream *stream)
{
	const int fault = fault_at("record");

	CALL_IF(fault ?: check_stream(stream));
	const struct made_event *made = (void *)event;
	if (made->home != queue_of(stream)->context || made->ends != made->home->ends)
		return INVALID_HANDLE;
	*event = end_of(stream);
	return OK;
}

ENTRY(cuEventRecord_ptsz, struct event *event, struct stream *stream) { return cuEventRecord(event, stream ?: THREADS_STREAM); }

ENTRY(cuEventRecordWithFlags, struct event *event, struct stream *stream) { return cuEventRecord(event, stream); }

ENTRY(cuEventSynchronize, struct event *event)
{
	CALL;
	await(*event);
	return OK;
}

static void await_copy(void *event)
{
	pthread_mutex_lock(&mutex);
	await(*(struct event *)event);
	pthread_mutex_unlock(&mutex);
	free(event);
}

ENTRY(cuStreamWaitEvent, struct stream *stream, struct event *event, unsigned flags)
{
	CALL_IF(flags > 1 ? INVALID_VALUE : check_stream(stream));
	enqueue(stream, await_copy, memcpy(malloc(sizeof *event), event, sizeof *event));
	return OK;
}

/* Like any wait for the whole context, it spoils a capture. */
ENTRY(cuCtxRecordEvent, struct context *context, struct event *event)
{
	CALL_IF(check_context(context));
	spoilt = true;
	*event = (struct event){ .context = context, .ticket = tickets };
	return OK;
}

ENTRY(cuStreamBeginCapture_v2, struct stream *stream) { return captured = stream, spoilt = false, graph_begin(stream); }

ENTRY(cuStreamEndCapture, struct stream *stream, void **graph) { return captured = NULL, graph_end(stream, graph, spoilt); }

ENTRY(cuStreamIsCapturing, struct stream *stream, int *status) { return *status = captured && stream == captured, OK; }

ENTRY(cuThreadExchangeStreamCaptureMode, int *mode)
{
	const int before = capture_mode;

	capture_mode = *mode;
	*mode = before;
	return OK;
}
