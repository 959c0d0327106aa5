/*
 * Counts a process's NCCL operations, and holds its threads once it has caught up with the keeper's
 * targets. ranksnap/model/cut.py says what the counters are and when they make a cut.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum operation { COLLECTIVE, SEND, RECEIVE };
enum descent { SPLIT, SHRINK };

/* Starts to listen for the keeper. False outside a job, where nothing is counted. */
bool cut_activate(void);

/* `id` is the same on all of the communicator's ranks. */
void cut_add(void *comm, uint64_t id, int rank, int size);
void cut_remove(void *comm);
bool cut_knows(void *comm);

/*
 * The id of the next communicator that is made from `parent`; 0 if that is not known. Splits and shrinks
 * are numbered apart, because a rank that a shrink leaves out still takes part in later splits.
 */
uint64_t cut_child_id(void *parent, enum descent descent, int color);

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
