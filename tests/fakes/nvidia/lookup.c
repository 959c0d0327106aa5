/* The ways by which a program finds functions that are not exported, and some that no release of CUDA has. */
#include "driver.h"

#include <pthread.h>
#include <string.h>

#define COUNTS(name) int name(_Atomic uint64_t *counter) { ++*counter; return OK; }

COUNTS(cuFutureCount)
static COUNTS(count_unexported)
static COUNTS(count_newer)
static COUNTS(count_per_thread)
static COUNTS(count_in_sized_table)
static COUNTS(count_in_bare_table)

/* More arguments of each kind than there are registers. */
double cuFutureWeigh(long a, long b, long c, long d, long e, long f, long g, long h, long i, long j, double k,
		     double l, double m, double n, double o, double p, double q, double r, double s,
		     _Atomic uint64_t *counter)
{
	const double all[] = { a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s };
	double sum = 0;

	for (unsigned at = 0; at < sizeof all / sizeof *all; at++)
		sum += (at + 1) * all[at];
	++*counter;
	return sum;
}

/* Calls back on the caller's thread, as the driver does for a profiler. */
int cuFutureCallBack(int (*function)(void *), void *argument) { return function(argument) ? UNKNOWN : OK; }

static pthread_key_t key;

static void count_end(void *counter) { ++*(_Atomic uint64_t *)counter; }

__attribute__((constructor)) static void make_key(void) { pthread_key_create(&key, count_end); }

int cuFutureCountThreadEnd(_Atomic uint64_t *counter) { ++*counter; return pthread_setspecific(key, counter); }

int cuGetProcAddress(const char *name, void **function, int version, uint64_t flags);

static void *find_entry(const char *name, const char *suffix)
{
	extern const struct entry __start_entries[], __stop_entries[];
	const size_t length = strlen(name);

	for (const struct entry *entry = __start_entries; entry < __stop_entries; entry++)
		if (!strncmp(entry->name, name, length) && !strcmp(entry->name + length, suffix))
			return entry->function;
	return NULL;
}

int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *outcome)
{
	*function = find_entry(name, "_v2") ?: find_entry(name, "");
	if (!strcmp(name, "cuGetProcAddress"))
		*function = version < 12000 ? (void *)cuGetProcAddress : (void *)cuGetProcAddress_v2;
	if (!strcmp(name, "cuFutureCount"))
		*function = flags == 2 ? count_per_thread : version < 14000 ? count_unexported : count_newer;
	if (outcome)
		*outcome = !*function;
	return OK;
}

int cuGetProcAddress(const char *name, void **function, int version, uint64_t flags)
{
	return cuGetProcAddress_v2(name, function, version, flags, NULL) ?: *function ? OK : NOT_FOUND;
}

int cuGetExportTable(const void **table, const char id[16])
{
	static const void *const sized[] = { (void *)32, NULL, "not a function", count_in_sized_table };
	static const void *const bare[] = { cuInit, count_in_bare_table, NULL };

	*table = !strcmp(id, "sized") ? sized : !strcmp(id, "bare") ? bare : NULL;
	return *table ? OK : INVALID_VALUE;
}
