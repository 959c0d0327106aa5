/*
 * A gate on every call into the CUDA driver. The driver's own lock lets some calls through, and they
 * fault while the process is checkpointed.
 *
 *   driver.c    makes every address that the driver gives out that of a thunk
 *   entries.c   has one entry and one thunk for each of the driver's functions
 *   thunks.c    counts a thread in and out, around a function of any signature
 *   gate.c      decides who may pass, and waits for those inside
 *   captures.c  keeps the gate open while a stream is being captured
 *   contexts.c  knows the contexts, and idle.c waits for their work
 *   sharing.c   keeps track of shared memory that cannot be carried
 *   requests.c  answers the keeper
 *   launches.c  takes NCCL's work to the cut, where graphs.c or kernels.c has found it
 *   identity.c  lets a process know its GPUs by the same ids after a move
 *   dmabufs.c   lets the verbs library make its dma-bufs again
 *
 * The other files work behind the gate, on the GPU's memory. See owning.h.
 *
 * The invariant: once `gate_settle(CLOSED)` has returned true, and until `gate_open`, no thread but the
 * driver's own is in the driver. A thread marks itself as inside and then reads the mode; the closer
 * writes the mode and then reads the marks. So one of them sees the other, given a fence in between,
 * which the closer has the kernel make in every thread: the thunk pays for none.
 */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#include "control.h"

#define POLL_MICROSECONDS 200

#pragma GCC visibility push(hidden)

enum mode {
	OPEN,
	DRAINING, /* only guests pass: calls without which the work on the GPU might never end */
	CLOSED,
};

enum place {
	OUTSIDE,
	INSIDE,
	GUEST,
	EXEMPT, /* for good. The driver's threads do the checkpoint, and run the callbacks that a drain awaits */
};

/* thunks.c relies on the layout of both. */
struct gate_entry {
	void *target; /* where the thunk goes: an observer, or else `function` */
	void *function;
	const char *name; /* NULL in a private table */
	bool guest;
	uint8_t beneath; /* one more than the place of sharing.c's observer, if it has one */
};

struct thread {
	_Atomic enum place place;
	void *return_address;
	uintptr_t saved_register;
	_Atomic(const struct gate_entry *) entry; /* of the latest call */
	_Atomic uint64_t calls;
	struct thread *next;
};

extern _Atomic enum mode gate_mode;
extern __thread struct thread *gate_self __attribute__((tls_model("initial-exec")));

/*
 * An observer stands in for the functions of one name, whatever their suffix (_v2, _ptsz), and runs
 * inside the gate. Before any other call into the driver it takes the variant that was meant from
 * DRIVER(itself). A list of observers ends with an empty one; entries.c names the lists, and a later one
 * takes the place of an earlier. One that takes the place of sharing.c's passes a call on to BENEATH(itself).
 */
struct observer {
	const char *name;
	void *function;
};

#define DRIVER(observer) ((typeof(&observer))gate_self->entry->function)
#define BENEATH(observer) ((typeof(&observer))entry_beneath())

/* Once, before the first thunk is given out. */
void gate_prepare(void);
/* For a thunk whose thread is new, or which found the gate not open. Returns when the call may go on. */
struct thread *gate_admit(const struct gate_entry *entry, const void *caller);
/* The calling thread passes from now on, and nobody waits for it. */
void gate_exempt_thread(void);
/* While the sum of the changes is positive, every call passes and the gate does not settle. */
void gate_prop_open(int change);

/* Does the slow part of a process's first `gate_settle`, which is then not in the pause. */
void gate_warm_up(void);
/* Enters the mode, and waits for the calls that it would not admit. If time runs out, `why` says for what. */
bool gate_settle(enum mode mode, int64_t deadline, struct control_text *why);
/* Fails while memory is absent. */
bool gate_open(void);

/*
 * Memory may be unmapped only during an absence. One can begin only after `gate_note_idle`, which is for a
 * closed gate behind which the GPU has been seen to be idle, and the gate does not open until it has ended.
 */
void gate_note_idle(void);
bool gate_is_idle(void);
bool gate_begin_absence(void);
void gate_end_absence(void);

/* Records that calls or shared memory may go unseen. Such a process is never checkpointed. */
void gate_fault(const char *reason);
/* Writes `calls COUNT`, and `fault REASON` if there is one. */
void gate_report(struct control_text *answer);

#pragma GCC visibility pop
