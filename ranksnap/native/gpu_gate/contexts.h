/* The process's CUDA contexts: the primary one of each device, and those that the job has created. */
#pragma once

#include <stdbool.h>

#pragma GCC visibility push(hidden)

bool context_is_created(const void *context);

/* The one that memory would belong to, if the calling thread allocated some now. Gives the driver's status. */
int context_current(void **context, int *device);

/* Calls `visit` with each context current in turn, until it returns false. Returns whether it got through all. */
bool contexts_visit(bool (*visit)(void *context, int device, void *argument), void *argument);

/* Waits for the work of all. Gives the driver's status. */
int contexts_synchronise(void);

#pragma GCC visibility pop
