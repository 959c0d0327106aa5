/* Splits each of the driver's large copies over several threads. */
#pragma once

#include <stddef.h>

/* `threads` counts the caller of copy_in_parallel. Both are called by the control thread only. */
void copy_start(unsigned threads);
void copy_stop(void);

void *copy_in_parallel(void *to, const void *from, size_t length);
