/*
 * Calls the fake driver by every route, each from a thread of its own, until FOLDER/stop exists. The
 * driver counts each call in FOLDER/counts, whose order is that of the names in FOLDER/routes.
 */
#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>
#include <execinfo.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

typedef int counting(uint64_t *counter);
counting cuFutureCount, cuFutureCountThreadEnd;
double cuFutureWeigh(long, long, long, long, long, long, long, long, long, long, double, double, double, double,
		     double, double, double, double, double, uint64_t *counter);
int cuFutureCallBack(int (*)(void *), void *);
int cuGetProcAddress(const char *, void *, int, uint64_t);
int cuGetProcAddress_v2(const char *, void *, int, uint64_t, int *);
int cuGetExportTable(void *, const char[16]);

static counting *volatile in_data = cuFutureCount;
static uint64_t *counts;
static struct route { counting *function; uint64_t *counter; } routes[32];
static FILE *names;

static int linked(uint64_t *counter) { return cuFutureCount(counter); }

/* The first call of a thread, and one that was held, take the thunk's other path. */
static int with_many_arguments(uint64_t *counter)
{
	return cuFutureWeigh(1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, counter) != 2470;
}

static void *return_address;

static int call_again(void *counter)
{
	void *frames[8];
	int found = 0;

	for (int i = backtrace(frames, 8); i--;)
		found |= frames[i] == return_address;
	assert(found);
	return cuFutureCount(counter);
}

static int from_a_callback(uint64_t *counter)
{
	return_address = __builtin_return_address(0);
	return cuFutureCallBack(call_again, counter);
}

static void *end_slowly(void *counter) { return cuFutureCountThreadEnd(counter), usleep(20000), NULL; }

static int at_the_end_of_a_thread(uint64_t *counter)
{
	pthread_t thread;
	return pthread_create(&thread, NULL, end_slowly, counter) ?: pthread_join(thread, NULL);
}

static void *go(void *argument)
{
	for (struct route *route = argument;; usleep(200))
		assert(!route->function(route->counter));
	return NULL;
}

static void start(const char *name, counting *function)
{
	static int count;
	pthread_t thread;

	assert(function);
	routes[count] = (struct route){ function, &counts[count] };
	fprintf(names, "%s\n", name);
	pthread_create(&thread, NULL, go, &routes[count++]);
}

int main(int argc, char **argv)
{
	void *library = dlopen("libcuda.so.1", RTLD_NOW), **table;
	typeof(&cuGetProcAddress_v2) resolver;
	counting *found;
	int outcome, fd;

	assert(argc == 2 && !chdir(argv[1]));
	fd = open("counts", O_RDWR | O_CREAT, 0600);
	assert(!ftruncate(fd, 4096));
	counts = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	names = fopen("routes", "w");
	backtrace((void *[1]){ 0 }, 1);

	start("linked", linked);
	start("a pointer in data", in_data);
	start("dlsym", dlsym(library, "cuFutureCount"));
	start("RTLD_DEFAULT", dlsym(RTLD_DEFAULT, "cuFutureCount"));
	start("RTLD_NEXT", dlsym(RTLD_NEXT, "cuFutureCount"));
	start("dlvsym", dlvsym(library, "cuFutureCount", "libcuda.so.1"));
	start("dlvsym of RTLD_NEXT", dlvsym(RTLD_NEXT, "cuFutureCount", "libcuda.so.1"));
	start("cuGetProcAddress", (cuGetProcAddress("cuFutureCount", &found, 11030, 0), found));
	start("a later version", (cuGetProcAddress_v2("cuFutureCount", &found, 14000, 0, &outcome), found));
	cuGetProcAddress_v2("cuGetProcAddress", &resolver, 13000, 0, NULL);
	start("a per-thread variant", (resolver("cuFutureCount", &found, 13000, 2, NULL), found));
	assert(!resolver("cuAbsent", &found, 13000, 0, &outcome) && !found && outcome);
	assert(!dlsym(RTLD_DEFAULT, "cuAbsent"));
	start("a table with a size", (cuGetExportTable(&table, (char[16]){ "sized" }), table[3]));
	assert(*(char *)table[2] == 'n');
	start("a table without", (cuGetExportTable(&table, (char[16]){ "bare" }), table[1]));
	start("a callback", from_a_callback);
	start("the end of a thread", at_the_end_of_a_thread);
	start("many arguments", with_many_arguments);
	fclose(names);

	for (int step = 1; access("stop", F_OK); step++, usleep(10000)) {
		FILE *draft = fopen("draft", "w");
		fprintf(draft, "%d", step);
		fclose(draft);
		rename("draft", "step.0");
	}
	_exit(0);
}
