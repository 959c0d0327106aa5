/*
 * The driver's lock waits for the GPU too, but by then the gate is closed to the threads that a kernel
 * may be waiting for. So the wait is made here first, by an event for each context: unlike
 * cuCtxSynchronize, that can be given up. Drivers before 555 have no such event, and are left to the lock.
 */
#include "idle.h"

#include <pthread.h>

#include "calls.h"
#include "contexts.h"

enum { EVENT_WITHOUT_TIMING = 2 };

#define GRACE_MILLISECONDS 500

/* A thread of its own, since any call can block, and the control thread must be free to open the gate. */
static pthread_t watcher;
static bool started;
static atomic_bool abandoned, certain;

static bool watch_context(void *context, int device, void *unused)
{
	void *event;
	int status = CU(cuEventCreate, &event, EVENT_WITHOUT_TIMING);

	(void)device, (void)unused;
	if (!status) {
		if (!abandoned && !(status = CU(cuCtxRecordEvent, context, event)))
			while (!abandoned && (status = CU(cuEventQuery, event)) == NOT_READY)
				nap(POLL_MICROSECONDS);
		CU(cuEventDestroy_v2, event);
	}
	return !status && !abandoned;
}

static void *watch(void *unused)
{
	gate_exempt_thread();
	certain = contexts_visit(watch_context, NULL);
	return unused;
}

static bool ended_by(int64_t deadline)
{
	const struct timespec until = { deadline / 1000, deadline % 1000 * 1000000 };

	started = started && pthread_clockjoin_np(watcher, NULL, CLOCK_MONOTONIC, &until);
	return !started;
}

enum idleness idle_await(int64_t deadline)
{
	if (!ended_by(deadline))
		return BUSY;
	abandoned = certain = false;
	started = !pthread_create(&watcher, NULL, watch, NULL);
	if (ended_by(deadline))
		return certain ? IDLE : UNCERTAIN;
	abandoned = true;
	ended_by(deadline_in(GRACE_MILLISECONDS));
	return BUSY;
}

static void in_child(void)
{
	started = false;
}

__attribute__((constructor)) static void watch_forks(void)
{
	pthread_atfork(NULL, NULL, in_child);
}
