/* Redirects the calls that libcuda, and nothing else in the process, makes into libc. */
#pragma once

#include <stdbool.h>

bool is_in_libcuda(void *address);

/*
 * Points libcuda's import of `name` at `function`, and returns what it pointed at.
 * NULL if libcuda has no such import, or it cannot be changed.
 */
void *redirect_import(const char *name, void *function);
