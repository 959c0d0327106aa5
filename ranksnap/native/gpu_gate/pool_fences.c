#include "pool_fences.h"

#include <stdlib.h>

#include "contexts.h"
#include "table.h"

#define MOST_BUSY_STREAMS 16

enum { EVENT_WITHOUT_TIMING = 2 };

#define RING(head) { .older = &head, .newer = &head }
/* From the oldest to the newest. The body may take its fence out. */
#define FOR_RING(fence, head) \
	for (struct fence *fence = (head).newer, *next; next = fence->newer, fence != &(head); fence = next)

/* Every fence is in one of these. A spare one keeps its event, so that a free has none to create. */
static struct fence ahead = RING(ahead), passed = RING(passed), spare = RING(spare);
static uint64_t placed;

static void take_out(struct fence *fence)
{
	fence->older->newer = fence->newer;
	fence->newer->older = fence->older;
}

static void put_after(struct fence *older, struct fence *fence)
{
	fence->older = older;
	fence->newer = older->newer;
	fence->newer->older = fence;
	older->newer = fence;
}

/* The default streams get ids of ours, since the documents do not say that the driver's differ by thread. */
int stream_identify(void *handle, struct stream *stream)
{
	static _Atomic uint64_t last = (uint64_t)1 << 63;
	static __thread uint64_t threads_id;

	*stream = (struct stream){ .handle = handle, .id = UINT64_MAX };
	if ((uintptr_t)stream->handle == THREADS_STREAM)
		stream->id = threads_id = threads_id ?: ++last;
	return CU(cuStreamGetCtx, stream->handle, &stream->context) ?:
	       CU(cuStreamGetDevice, stream->handle, &stream->device) ?:
	       (uintptr_t)stream->handle > THREADS_STREAM ? CU(cuStreamGetId, stream->handle, &stream->id) : 0;
}

bool stream_is_same(const struct stream *a, const struct stream *b)
{
	return a->id == b->id && a->context == b->context;
}

static int create_event(void *context, void **event)
{
	int status = CU(cuCtxPushCurrent_v2, context);

	if (!status) {
		status = CU(cuEventCreate, event, EVENT_WITHOUT_TIMING);
		CU(cuCtxPopCurrent_v2, &context);
	}
	return status;
}

static int find_spare(void *context, struct fence **found)
{
	void *event;
	int status;

	FOR_RING(fence, spare)
		if (fence->stream.context == context) {
			*found = fence;
			return 0;
		}
	if ((status = create_event(context, &event)))
		return status;
	*found = enough(malloc(sizeof(**found)));
	(*found)->event = event;
	put_after(&spare, *found);
	return 0;
}

/* Its order is fixed before the record, so it lies behind all the work that any fence of a lower order is for. */
int fence_place(const struct stream *stream, struct fence **made, pthread_mutex_t *lock)
{
	struct fence *fence;
	int status = find_spare(stream->context, &fence);

	if (status)
		return status;
	take_out(fence);
	*fence = (struct fence){ .stream = *stream, .event = fence->event, .holds = 1, .order = ++placed };
	if (lock)
		pthread_mutex_unlock(lock);
	status = CU(cuEventRecord, fence->event, stream->handle);
	if (lock)
		pthread_mutex_lock(lock);
	put_after(status ? &spare : ahead.older, fence);
	*made = status ? NULL : fence;
	return status;
}

struct fence *fence_hold(struct fence *fence)
{
	if (fence)
		fence->holds++;
	return fence;
}

void fence_let_go(struct fence *fence)
{
	if (!fence || --fence->holds)
		return;
	take_out(fence);
	if (fence->event)
		put_after(&spare, fence);
	else
		free(fence);
}

int capture_mode_swap(int *mode)
{
	CU(cuThreadExchangeStreamCaptureMode, mode);
	return *mode;
}

static void pass(struct fence *fence)
{
	fence->passed = true;
	take_out(fence);
	put_after(&passed, fence);
}

/* Behind a fence that has not been passed, none of that stream's is asked about. */
void fences_poll(void)
{
	const struct stream *busy[MOST_BUSY_STREAMS];
	unsigned count = 0;

	if (ahead.newer == &ahead)
		return;
	SPARING_CAPTURES;
	FOR_RING(fence, ahead) {
		bool skip = false;

		for (unsigned i = 0; i < count && !skip; i++)
			skip = stream_is_same(busy[i], &fence->stream);
		if (!skip && !CU(cuEventQuery, fence->event))
			pass(fence);
		else if (!skip && count < MOST_BUSY_STREAMS)
			busy[count++] = &fence->stream;
	}
}

void fences_await(pthread_mutex_t *lock)
{
	const uint64_t last = placed;
	int status = 0;

	SPARING_CAPTURES;
	while (!status && ahead.newer != &ahead && ahead.newer->order <= last) {
		struct fence *fence = fence_hold(ahead.newer);
		void *const event = fence->event;

		pthread_mutex_unlock(lock);
		status = CU(cuEventSynchronize, event);
		pthread_mutex_lock(lock);
		if (!status)
			pass(fence);
		fence_let_go(fence);
	}
}

static bool belongs(const struct fence *fence, const void *context, int device)
{
	return context ? fence->stream.context == context :
			 fence->stream.device == device && !context_is_created(fence->stream.context);
}

void fences_end(const void *context, int device)
{
	FOR_RING(fence, ahead)
		if (belongs(fence, context, device))
			pass(fence);
	FOR_RING(fence, passed)
		if (belongs(fence, context, device))
			fence->event = NULL;
	FOR_RING(fence, spare)
		if (belongs(fence, context, device)) {
			take_out(fence);
			free(fence);
		}
}

void fences_forget(void)
{
	ahead = (struct fence)RING(ahead);
	passed = (struct fence)RING(passed);
	spare = (struct fence)RING(spare);
}
