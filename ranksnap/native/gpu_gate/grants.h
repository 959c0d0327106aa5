/*
 * A restored job still has the CUDA_VISIBLE_DEVICES of its first start, and hands it to its children. Here that
 * comes to name the GPUs that have taken the old ones' places: in the environment of a program that starts,
 * and in what the driver reads in a process that was already there.
 *
 * ranksnap/node/gpu/moves.py writes a line for each restore. It begins with what stands in for an unset variable.
 * Then comes each GPU that the job could open, in CUDA's order: its old UUID, its new one, and its new number.
 * A "-" is nothing, and a GPU without a number is no longer granted.
 */
#pragma once

#include <stdbool.h>

#pragma GCC visibility push(hidden)

/* For the driver's own calls of getenv. */
char *grants_getenv(const char *name);
/* Whether the process can still see that device, though it is no longer the job's. */
bool grants_forbid(int device);

#pragma GCC visibility pop
