/*
 * Counts a process's NCCL operations, and holds its threads once it has caught up with the keeper's
 * targets. ranksnap/model/cut.py says what the counters are and when they make a cut.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum operation { COLLECTIVE, SEND, RECEIVE };

/* Starts to listen for the keeper. False outside a job, where nothing is counted. */
bool cut_activate(void);

/* `id` is the same on all of the communicator's ranks. */
void cut_add(void *comm, uint64_t id, int rank, int size);
void cut_remove(void *comm);
bool cut_knows(void *comm);

/*
 * The id of a communicator that NCCL has agreed to make from `parent`; 0 if that is not known. A rank can count
 * only the calls that it takes part in, so shrinks are numbered apart from splits, and by whom they leave out.
 */
uint64_t cut_split_id(void *parent, int color);
uint64_t cut_shrink_id(void *parent, const int *excluded, int count);

/*
 * Counts an operation that is about to be issued, after waiting at the cut if the thread is at rest.
 * The thread then counts as moving until cut_rest, and is not held again: a group is issued whole.
 */
void cut_issue(void *comm, enum operation operation, int peer);
void cut_retract(void *comm, enum operation operation, int peer);

/* Counts the thread as moving, for a call that waits for peers but that they cannot be told to make. */
void cut_move(void);
void cut_rest(void);

uint64_t cut_hash(uint64_t seed, const void *bytes, uint64_t length);
