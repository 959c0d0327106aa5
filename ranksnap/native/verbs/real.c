#include "real.h"

#include <dlfcn.h>
#include <pthread.h>

static struct real_functions functions;

static void load(void)
{
	functions.library = dlopen("libibverbs.so.1", RTLD_NOW | RTLD_NODELETE);
#define FIND(name) functions.name = real_symbol(functions.library, #name);
	if (functions.library) {
		REAL_FUNCTIONS(FIND)
	}
	dlerror();
}

const struct real_functions *real_verbs(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, load);
	return &functions;
}
