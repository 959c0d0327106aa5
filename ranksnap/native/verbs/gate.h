/*
 * Who may touch the real objects, and when.
 *
 * One mutex guards every object's life and attributes; the data path takes only its own queue's spin
 * lock. The order is: the mutex, a send or receive queue, a completion queue, the list of host regions.
 *
 * Unless they say otherwise, the objects' functions need the gate, and return 0 or an errno value.
 * A *_realize function makes the real object where there is none.
 */
#pragma once

#include <errno.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "control.h"

#define LIKELY(condition) __builtin_expect(!!(condition), 1)
#define UNLIKELY(condition) __builtin_expect(!!(condition), 0)
#define OUT_OF_LINE __attribute__((noinline))

enum phase {
	RUNNING,
	DRAINING, /* new sends are queued; all else goes on */
	SEALED,   /* only the control thread touches a real object */
};

extern enum phase phase;

/* For the application's threads. Takes the mutex, once the process is not sealed. */
void gate_enter(void);
/* For the control thread. Takes the mutex in any phase. */
void gate_lock(void);
/* Keeps errno. */
void gate_leave(void);

/* Whether this thread is between the two, even if it has stepped out. */
bool gate_is_held(void);

/* Holds the gate to the end of the block. */
#define GATE() GATE_BY(gate_enter)
#define GATE_BY(enter) __attribute__((cleanup(gate_leave_scope))) const int gate_scope = (enter(), 0)
static inline void gate_leave_scope(const int *scope)
{
	(void)scope;
	gate_leave();
}

/* Lets go of the mutex until the phase has changed and is not SEALED. */
void gate_wait(void);
/* Brackets a slow real call: other threads may enter meanwhile, but the process is not sealed. */
void gate_step_out(void);
void gate_step_in(void);

/* The caller then applies it to every queue. */
void gate_set_phase(enum phase next);

/* Lets go of the mutex for a moment. False if `deadline`, from deadline_in, has passed. */
bool gate_pause(long long deadline);

static inline void *fail(int error)
{
	errno = error;
	return NULL;
}

/* For the end of a failed constructor. */
static inline void *discard(void *object, int error)
{
	free(object);
	return fail(error);
}

/* Where failing would lose a completion or an event, no memory ends the process. */
void *must_have(void *memory);

typedef atomic_int spinlock;

void spin_contended(spinlock *lock);

static inline bool spin_try(spinlock *lock)
{
	return !atomic_exchange_explicit(lock, 1, memory_order_acquire);
}

static inline void spin_lock(spinlock *lock)
{
	if (UNLIKELY(!spin_try(lock)))
		spin_contended(lock);
}

static inline void spin_unlock(spinlock *lock)
{
	atomic_store_explicit(lock, 0, memory_order_release);
}

/* Holds a spin lock to the end of the block. */
#define SPIN_LOCKED(lock) __attribute__((cleanup(spin_unlock_scope))) spinlock *spun = (spin_lock(lock), lock)
static inline void spin_unlock_scope(spinlock **scope)
{
	spin_unlock(*scope);
}
