#include "real.h"

#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>

#include "loaded.h"

struct walk {
	int skip;
	char path[PATH_MAX];
};

static int nth_object(struct dl_phdr_info *object, size_t size, void *argument)
{
	struct walk *walk = argument;

	(void)size;
	return !walk->skip-- && snprintf(walk->path, sizeof(walk->path), "%s", object->dlpi_name) >= 0;
}

/*
 * RTLD_NEXT would not do: Python loads a framework, and with it NCCL, outside the global scope. The
 * objects are taken one at a time because dlopen must not be called from inside dl_iterate_phdr.
 */
static void *search(const char *name)
{
	Dl_info self, owner;

	dladdr(search, &self);
	for (int index = 1;; index++) {
		struct walk walk = { .skip = index };
		void *library, *found;

		if (!dl_iterate_phdr(nth_object, &walk))
			return NULL;
		library = dlopen(walk.path, RTLD_LAZY | RTLD_NOLOAD);
		found = library ? dlsym(library, name) : NULL;
		if (found && dladdr(found, &owner) && owner.dli_fbase != self.dli_fbase)
			return found; /* the reference stays, so that the address does */
		if (library)
			dlclose(library);
	}
}

static __thread bool searching;
static const void *_Atomic nccl;

static const void *object_at(const void *address)
{
	struct dl_find_object object;

	return _dl_find_object((void *)address, &object) ? NULL : object.dlfo_link_map;
}

bool real_is_libnccl(const void *address)
{
	return nccl && (!address || object_at(address) == nccl);
}

void *real_function(const char *name, void *_Atomic *cache)
{
	if (!*cache && !searching) {
		searching = true;
		*cache = search(name);
		if (*cache && is_in_library(*cache, "libnccl.so.2"))
			nccl = object_at(*cache);
		searching = false;
		dlerror();
	}
	return *cache;
}

/*
 * For the verbs library, which sees every dlsym: a function that was looked up on NCCL's own handle, as
 * by ctypes, is swapped for ours. That of a second NCCL in the process is not, since ours calls the first.
 */
void *ranksnap_collectives_wrap(const char *name, void *found)
{
	void *ours, *first;

	if (!found || searching)
		return found;
	searching = true;
	ours = own_function(name);
	first = ours ? search(name) : NULL;
	searching = false;
	dlerror();
	return first == found ? ours : found;
}
