/* A fence is a point in a stream, behind which some memory is no longer used. The caller does the locking. */
#pragma once

#include "owning.h"

#pragma GCC visibility push(hidden)

struct stream {
	void *handle, *context;
	uint64_t id; /* with the context, it is never that of another stream, as the handle may be */
	int device;
};

struct fence {
	struct stream stream;
	void *event; /* NULL once its context has ended */
	bool passed;
	unsigned holds;
	uint64_t order;
	struct fence *older, *newer;
};

/* To the end of the block, this thread's calls do not spoil a capture, as a query of an event otherwise would. */
#define SPARING_CAPTURES __attribute__((cleanup(capture_mode_swap))) int before = capture_mode_swap(&(int){ RELAXED })
enum { RELAXED = 2 };
int capture_mode_swap(int *mode);

/* `handle` is as `entry_stream` gives it. */
int stream_identify(void *handle, struct stream *stream);
bool stream_is_same(const struct stream *a, const struct stream *b);

/*
 * Gives a fence with one hold, at the stream's present end. That blocks if the stream's queue is full, and its work
 * may be waiting for another thread. So if it is given the lock, it lets go of that meanwhile.
 */
int fence_place(const struct stream *stream, struct fence **fence, pthread_mutex_t *lock);
/* Both let NULL pass. */
struct fence *fence_hold(struct fence *fence);
void fence_let_go(struct fence *fence);

/* Brings `passed` up to date, and does not wait. */
void fences_poll(void);
/* Waits for every fence that there is now. It lets go of the lock meanwhile. */
void fences_await(pthread_mutex_t *lock);
/* For a context whose work has ended, as `allocations_end` names it. Its events are not used again. */
void fences_end(const void *context, int device);
/* In a forked child. */
void fences_forget(void);

#pragma GCC visibility pop
