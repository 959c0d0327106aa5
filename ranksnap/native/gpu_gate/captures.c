/* Waiting for the GPU would spoil a capture, and any thread may take part in one. So captures end first. */
#include "captures.h"

#include <pthread.h>
#include <stdlib.h>

#include "calls.h"
#include "graphs.h"
#include "launches.h"

enum { BY_IMPLICATION = 906, WRONG_THREAD = 908 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct capture {
	uintptr_t stream;
	struct capture *next;
} *captures;

/* Of the default streams only a thread's own can be captured, and it has two names. */
static uintptr_t identity(uintptr_t stream)
{
	return stream <= THREADS_STREAM ? (uintptr_t)pthread_self() : stream;
}

bool captures_are_open(void)
{
	LOCKED(&lock);
	return captures;
}

bool stream_is_captured(void *stream)
{
	int captured = 0;

	return captures_are_open() && (CU(cuStreamIsCapturing, stream, &captured) == BY_IMPLICATION || captured);
}

static void begun(uintptr_t stream)
{
	struct capture *capture = malloc(sizeof(*capture));

	if (!capture) {
		gate_fault("it ran out of memory");
		return;
	}
	LOCKED(&lock);
	*capture = (struct capture){ identity(stream), captures };
	captures = capture;
	gate_prop_open(1);
	launches_note_captures(1);
}

static void ended(uintptr_t stream)
{
	struct capture **link = &captures, *capture;

	pthread_mutex_lock(&lock);
	while (*link && (*link)->stream != identity(stream))
		link = &(*link)->next;
	if ((capture = *link)) {
		*link = capture->next;
		gate_prop_open(-1);
		launches_note_captures(-1);
	}
	pthread_mutex_unlock(&lock);
	free(capture);
}

/* The variants have up to six arguments, all in registers. A rank that is held at the NCCL cut begins none. */
static int begin_capture(uintptr_t stream, uintptr_t b, uintptr_t c, uintptr_t d, uintptr_t e, uintptr_t f)
{
	const struct launch nothing = { .stream = (void *)stream };
	int status;

	launch_begin(&nothing);
	if (!(status = DRIVER(begin_capture)(stream, b, c, d, e, f)))
		begun(stream);
	return launch_end(&nothing, status);
}

static int begin_new_graph(uintptr_t stream, uintptr_t mode)
{
	const int status = begin_capture(stream, mode, 0, 0, 0, 0);

	if (!status)
		graphs_begin((void *)stream);
	return status;
}

/* A capture that has been spoilt ends too, with an error. */
static int end_capture(uintptr_t stream, void *graph)
{
	const int status = DRIVER(end_capture)(stream, graph);

	if (status != WRONG_THREAD)
		ended(stream);
	return status;
}

/* First, because the driver may give the stream's handle to another thread at once. */
static int destroy_stream(uintptr_t stream)
{
	if (stream > THREADS_STREAM)
		ended(stream);
	return DRIVER(destroy_stream)(stream);
}

const struct observer capture_observers[] = {
	{ "cuStreamBeginCapture", begin_new_graph },
	{ "cuStreamBeginCaptureToGraph", begin_capture },
	{ "cuStreamEndCapture", end_capture },
	{ "cuStreamDestroy", destroy_stream },
	{ 0 },
};

static void in_child(void)
{
	pthread_mutex_init(&lock, NULL);
	captures = NULL;
}

__attribute__((constructor)) static void watch_forks(void)
{
	pthread_atfork(NULL, NULL, in_child);
}
