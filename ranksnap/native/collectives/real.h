/* Finds the functions of the NCCL that the application has loaded. */
#pragma once

#include <stdbool.h>

/* NULL if no library but this one defines it. `cache` keeps the answer. */
void *real_function(const char *name, void *_Atomic *cache);

/* Whether the NCCL that has been called is a libnccl.so.2 of its own, and holds the address if one is given. */
bool real_is_libnccl(const void *address);

#define REAL(name) ({ static void *_Atomic cache; (typeof(&name))real_function(#name, &cache); })
