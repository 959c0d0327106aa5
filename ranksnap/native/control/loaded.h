/* Reads and edits the dynamic sections of loaded libraries, without the dynamic linker's help. */
#pragma once

#include <stdbool.h>

#define LIBCUDA "libcuda.so.1"

/* A function that a loaded library defines, or NULL. */
void *loaded_function(const char *soname, const char *name);
/* The same for libc. It calls no other library, so a sanitizer that is starting up may cause it. */
void *libc_function(const char *name);
/* The definition after this library's, which may be another preloaded one's. It is kept in `cache`. */
void *next_function(_Atomic(void *) *cache, const char *name);
/* A function that this library exports, or NULL. */
void *own_function(const char *name);

/* Takes no lock, unlike dladdr, and calls nothing that a sanitizer intercepts. */
bool is_in_library(const void *address, const char *soname);
/* Whether the address lies among the functions of a loaded object. */
bool is_code(const void *address);

/* Points one library's calls of an import at `function`. Returns what they pointed at, or NULL if it cannot. */
void *swap_import(const char *soname, const char *name, void *function);

/*
 * The same for every other object that is loaded now, and each import for which `choose` gives a function. A call
 * that already leads into this library stays.
 */
void swap_imports_everywhere(void *(*choose)(const char *name));

/* Stores a pointer in a loaded object, also where that is read-only. */
bool overwrite_pointer(void **place, void *value);

/*
 * Has the library at `address` export `replace(name, function)` for each of its functions. The loader
 * gives that to every later look-up, and what other objects have already bound is changed to match.
 * `replace` must give the same answer each time. False if something could not be written.
 */
bool replace_exports(const void *address, void *(*replace)(const char *name, void *function));
