/*
 * A program gets the address of a driver function from one of three places: the library's symbol table
 * (by linking, dlsym or dlvsym, in any scope), cuGetProcAddress, or a private table from
 * cuGetExportTable. Here each is made to give a thunk instead, so no list of functions is needed, and a
 * process without the driver sees no CUDA symbol that it would not have seen.
 */
#include <ctype.h>
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "entries.h"
#include "grants.h"
#include "identity.h"
#include "loaded.h"

#define LARGEST_TABLE 65536

static pthread_mutex_t tables_lock = PTHREAD_MUTEX_INITIALIZER;

/* The version and the flags choose among several functions, so the driver is asked first. */
static int get_proc_address(const char *name, void **function, int version, uint64_t flags, void *outcome)
{
	const int status = DRIVER(get_proc_address)(name, function, version, flags, outcome);

	if (!status)
		*function = entry_thunk(name, *function);
	return status;
}

/* Most tables begin with their size in bytes. The others are a run of functions. */
static void gate_table(void **table)
{
	const uintptr_t size = (uintptr_t)table[0];
	const bool sized = size <= LARGEST_TABLE;

	if (!is_code(gate_self->entry->function))
		gate_fault("it cannot tell the driver's functions from its data");
	for (size_t i = 0; sized ? i < size / sizeof(*table) : is_code(table[i]); i++)
		if (is_in_library(table[i], LIBCUDA) && is_code(table[i]) &&
		    !overwrite_pointer(&table[i], entry_thunk(NULL, table[i])))
			gate_fault("it cannot write to one of the driver's tables");
}

/*
 * Tables are changed in place, because the runtime and the driver compare their addresses. They also
 * compare that of one function, in a greeting at start-up that touches no GPU. Its table is left alone.
 */
static int get_export_table(void ***table, const unsigned char *id)
{
	static const unsigned char greeting[16] = { 0xd4, 0x08, 0x20, 0x55, 0xbd, 0xe6, 0x70, 0x4b,
						    0x8d, 0x34, 0xba, 0x12, 0x3c, 0x66, 0xe1, 0xf2 };
	const int status = DRIVER(get_export_table)(table, id);

	if (!status && *table && memcmp(id, greeting, sizeof(greeting))) {
		LOCKED(&tables_lock);
		gate_table(*table);
	}
	return status;
}

const struct observer driver_observers[] = {
	{ "cuGetProcAddress", get_proc_address },
	{ "cuGetExportTable", get_export_table },
	{ 0 },
};

struct start {
	void *(*run)(void *);
	void *argument;
};

/* Exported, since the staging library knows the driver's threads by where they begin. */
void *ranksnap_gate_driver_thread(void *argument)
{
	const struct start start = *(struct start *)argument;

	free(argument);
	gate_exempt_thread();
	return start.run(start.argument);
}

static int create_thread(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *), void *argument)
{
	struct start *start = malloc(sizeof(*start));
	int error;

	if (!start)
		return EAGAIN;
	*start = (struct start){ run, argument };
	if ((error = pthread_create(thread, attributes, ranksnap_gate_driver_thread, start)))
		free(start);
	return error;
}

/* A thread that ends enters the driver too, to give up what it had there. */
static int create_key(pthread_key_t *key, void (*destructor)(void *))
{
	return pthread_key_create(key, entry_thunk("the end of a thread", destructor));
}

/* The rest of its exports are for debuggers, which call them in a stopped process. */
static void *gate_export(const char *name, void *function)
{
	return name[0] == 'c' && name[1] == 'u' && isupper(name[2]) ? entry_thunk(name, function) : function;
}

static void in_child(void)
{
	pthread_mutex_init(&tables_lock, NULL);
}

static void prepare(void)
{
	gate_prepare();
	pthread_atfork(NULL, NULL, in_child);
}

/*
 * Every library's start-up code calls this profiling hook, if anyone defines it. The driver does so
 * after it has been relocated and before its constructors, or those of its users, have run. If it ever
 * does not, the process has no gate, which the keeper sees and refuses.
 */
void __gmon_start__(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	const void *caller = __builtin_return_address(0);

	if (is_in_library(caller, LIBNVML) && control_folder())
		replace_exports(caller, identity_nvml_export);
	if (!is_in_library(caller, LIBCUDA) || !control_folder())
		return;
	pthread_once(&once, prepare);
	if (!replace_exports(caller, gate_export))
		gate_fault("it cannot write to the driver's symbol table");
	swap_import(LIBCUDA, "pthread_create", create_thread);
	swap_import(LIBCUDA, "pthread_key_create", create_key);
	swap_import(LIBCUDA, "getenv", grants_getenv);
}
