/*
 * What this library and the gate's tell each other. NCCL's work can reach the GPU without a call that is counted
 * here: from a CUDA graph, or from an NCCL that is linked statically. Only the gate sees those launches.
 * Each library works without the other, so each declares the other's functions weak.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum operation { COLLECTIVE, SEND, RECEIVE, SIGNAL, AWAIT_SIGNAL, OPERATIONS };

struct work {
	void *comm;
	enum operation operation;
	int peer;
	int64_t count;
};

/* Whether an NCCL kernel that is launched from this address belongs to an operation that has been counted. */
bool ranksnap_cut_counts(const void *caller);

/*
 * Waits at the cut, and then counts what a graph is about to replay. `uncounted` says that the launch has NCCL
 * kernels beyond those. With neither, a capture is about to begin. The thread is moving until
 * ranksnap_cut_launched, which takes back what was not launched.
 */
void ranksnap_cut_launch(const struct work *works, size_t count, bool uncounted, const void *stream);
void ranksnap_cut_launched(const struct work *refused, size_t count);

/* The gate cannot close during a stream capture, so a process is not at rest while one is open. */
void ranksnap_cut_captures(int change);

/* Notes the work as part of the graph that the stream is being captured into, if it is. */
void ranksnap_gate_note(void *stream, const struct work *work);

/* How many uncounted launches have not ended: on one stream, or with NULL on all. It makes no call of the driver. */
unsigned ranksnap_gate_backlog(const void *const *stream);
