/* Finds the functions of the NCCL that the application has loaded. */
#pragma once

/* NULL if no library but this one defines it. `cache` keeps the answer. */
void *real_function(const char *name, void *_Atomic *cache);

#define REAL(name) ({ static void *_Atomic cache; (typeof(&name))real_function(#name, &cache); })
