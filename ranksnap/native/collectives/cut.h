/*
 * Counts a process's NCCL operations, and holds its threads once it has caught up with the keeper's
 * targets. ranksnap/model/cut.py says what the counters are and when they make a cut.
 */
#pragma once

#include "launches.h"

/* Starts to listen for the keeper. False outside a job, where nothing is counted. */
bool cut_activate(void);

/* `id` is the same on all of the communicator's ranks. */
void cut_add(void *comm, uint64_t id, int rank, int size);
bool cut_knows(void *comm);
/* Its operations have been aborted, so its counts no longer say who waits for whom. It can still have children. */
void cut_revoke(void *comm);
/* Frees the handle for NCCL to give out again. Peers see the counts until cut_forget is given the result. */
void *cut_close(void *comm);
void cut_forget(void *closed);

/*
 * The id of a communicator that NCCL has agreed to make from `parent`; 0 if that is not known. A rank can count
 * only the calls that it takes part in, so shrinks are numbered apart from splits, and by whom they leave out.
 */
uint64_t cut_split_id(void *parent, int color);
uint64_t cut_shrink_id(void *parent, const int *excluded, int count);

/*
 * Counts operations that are about to be issued, after waiting at the cut if the thread is at rest.
 * The thread then counts as moving until cut_rest, and is not held again: a group is issued whole.
 */
void cut_issue(const struct work *works, size_t count, bool replayed, const void *stream);
void cut_retract(const struct work *works, size_t count);
/* The same for a launch that nobody can count, which the keeper lets ranks make step by step. */
void cut_step(const void *stream, bool partly_counted);
/* The same for the start of a stream capture, in the middle of which a thread could not be held. */
void cut_yield(const void *stream);

/* Counts the thread as moving, for a call that waits for peers but that they cannot be told to make. */
void cut_move(void);
void cut_rest(void);

/* True while the process is held, and afterwards for as long again, up to ten minutes. */
bool cut_was_held_lately(void);

uint64_t cut_hash(uint64_t seed, const void *bytes, uint64_t length);
