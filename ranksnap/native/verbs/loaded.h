/* Reads and edits the dynamic sections of loaded libraries, without the dynamic linker's help. */
#pragma once

#include <stdbool.h>

/* A function that a loaded library defines, or NULL. */
void *loaded_function(const char *soname, const char *name);
/* The same for libc. It calls no other library, so a sanitizer that is starting up may cause it. */
void *libc_function(const char *name);
/* A function that this library exports, or NULL. */
void *own_function(const char *name);

/* Points one library's calls of an imported function at another. False if it is not loaded. */
bool redirect_import(const char *soname, const char *name, void *function);
