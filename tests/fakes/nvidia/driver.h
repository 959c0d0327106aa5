/* What the files of the fake libcuda share. One mutex guards all of a process's state. */
#pragma once
#include "fake.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* Defines a function of the driver's API, which cuGetProcAddress then knows. */
struct entry { const char *name; void *function; };
#define ENTRY(name, ...)                                                                                 \
	int name(__VA_ARGS__);                                                                           \
	static const struct entry entry_##name __attribute__((used, section("entries"))) = { #name, name }; \
	int name(__VA_ARGS__)

/* Begins a call: waits while the process is locked, and has the mutex until the function returns. */
#define CALL_IF(check)                                              \
	const int entered __attribute__((cleanup(leave))) = enter() ?: (check); \
	if (entered)                                                \
		return entered
#define CALL CALL_IF(OK)
#define CALL_IN_CONTEXT CALL_IF(check_context(current_context()))

#define EACH(item, list) for (typeof(list) item = list, after; item && (after = item->next, true); item = after)
#define PUSH(list, ...) ({ typeof(list) made = malloc(sizeof *made); *made = (typeof(*made)){ __VA_ARGS__, .next = list }; list = made; })
#define REMOVE(list, item) ({ typeof(list) *link = &list; while (*link != item) link = &(*link)->next; *link = item->next; free(item); })

#pragma GCC visibility push(hidden)

#define PAGE (2UL << 20)
#define MOST_GPUS 8
#define UUID_TEXT 48
#define NO_RANK -1

/* folder.c: the node, as the test has described it in the driver's folder. */
const char *driver_folder(void);
bool read_setting(const char *name, unsigned index, char *text, unsigned size);
uint64_t number_setting(const char *name);
void append_line(const char *name, const char *format, ...);
bool gpu_uuid(unsigned index, char uuid[UUID_TEXT]);
int gpu_minor(unsigned index, char uuid[UUID_TEXT]);
bool gpu_is_faster(const char *uuid);
void note_reachable(void);
bool gpu_exists(const char *uuid);
char *format_uuid(const unsigned char bytes[16], char text[UUID_TEXT]);
unsigned pci_bus(const char *uuid);
bool fault_is(const char *kind, const char *point, int rank);
int injected(const char *point, int rank, int pid);

/* process.c: the process's state, and the thread that changes it. */
#define MAILBOX ((struct mailbox *)0x200000000000)
#define MAGIC 0x66616b6563756461ULL

/* tests/fakes/gpu.py reads the fields up to `devices`. */
struct mailbox {
	uint64_t magic;
	int32_t rank, state;
	char folder[512];
	struct { char uuid[UUID_TEXT]; uint64_t bytes; } devices[MOST_GPUS]; /* by ordinal */
	int32_t device_count, request_fd, result;
	uint64_t answered;
};

struct request {
	uint64_t ticket;
	int32_t action;
	uint32_t timeout_ms, pair_count;
	struct gpu_pair pairs[MOST_GPUS];
};

extern pthread_mutex_t mutex;
extern pthread_cond_t changed;
extern bool initialised, restored;
extern __thread bool runs_a_stream;
int enter(void);
void leave(const int *entered);
int fault_at(const char *point);
void start_thread(void *(*run)(void *), void *argument, const char *name);
bool read_mailbox(int pid, struct mailbox *copy);
__attribute__((noreturn)) void gpu_fault(const char *what, uintptr_t address);
static inline int check_device(int device) { return device >= 0 && device < MAILBOX->device_count ? OK : INVALID_DEVICE; }

/* ledger.c: memory is a sparse file, which counts for as long as anyone has it open or mapped. */
enum kind { ON_DEVICE = 'd', ON_HOST = 'h', OF_CONTEXT = 'c', MULTICAST = 'm' };
#define NAME_TEXT 16
#define HEADER (64 << 10)

struct header {
	uint64_t size;
	char name[NAME_TEXT], gpu[UUID_TEXT];
	enum kind kind;
	int handle_types, gpudirect;
	char rest[]; /* multicast.c's */
};

int ledger_create(const struct header *wanted, struct header **made);
int ledger_open(const char *name);
int ledger_export(const char *name);
bool ledger_name_of(int exported, char name[NAME_TEXT]);
struct header *ledger_hold(const char *name);
void ledger_drop(struct header *header);
uint64_t ledger_used(const char *gpu, unsigned *contexts);

/* memory.c: a process's reference to such a file, and the cuMem calls on handles. */
struct location { int type, id; };
enum { AT_DEVICE = 1, AT_HOST, AT_HOST_NUMA, AT_CURRENT_NUMA };
enum { AS_DESCRIPTOR = 1, AS_FABRIC = 8 };

struct memory {
	struct header *header; /* NULL while the process is checkpointed */
	struct header facts;
	struct location location;
	uint64_t handle;       /* 0 for memory that is not cuMem's */
	unsigned handles, uses; /* releases that are due; mappings and bindings */
	bool imported;
	bool unsavable;        /* makes the checkpoint call fail */
	struct memory *next;
};

extern struct memory *memories;
int memory_create(struct header facts, struct location location, struct memory **made);
int memory_import(const char *name, struct memory **made);
uint64_t memory_give_handle(struct memory *memory);
struct memory *memory_by_handle(uint64_t handle);
void memory_collect(struct memory *memory);
void memory_publish(void);

/* addresses.c: reservations, and what is mapped in them. */
enum { READ = 1, READ_WRITE = 3, HOST_SLOT = MOST_GPUS };

struct mapping {
	uintptr_t start;
	size_t size;
	struct memory *memory;
	char access[MOST_GPUS + 1];
	struct context *context; /* only for what cuMemAlloc or legacy IPC has made */
	size_t asked;
	unsigned opened, sync_memops;
	uint64_t id;
	struct mapping *next;
};

struct range { uintptr_t start; size_t size; struct range *next; };

extern struct mapping *mappings;
extern struct range *reservations;
struct range *range_at(struct range *list, uintptr_t address);
struct mapping *mapping_at(uintptr_t address);
uintptr_t reserve(size_t size, size_t alignment, uintptr_t hint);
void unreserve(uintptr_t start);
struct mapping *map(uintptr_t start, struct memory *memory);
void unmap(struct mapping *mapping);
void attach(const struct mapping *mapping);
void detach(const struct mapping *mapping);

/* allocations.c: cuMemAlloc, legacy IPC and pinned host memory. */
extern struct range *pinned;
void free_allocations(struct context *context);

/* multicast.c */
void multicast_await(struct memory *object);
void multicast_forget(struct memory *object);
void multicast_store(const char *name, size_t offset, const void *from, size_t size);
void multicast_sum(const char *name, size_t offset, uint64_t *sums, size_t count);

/* contexts.c */
struct context {
	int device;
	unsigned flags, retained, peers, ends;
	struct memory *memory; /* NULL once it is destroyed */
	struct stream *stream;
};

struct context *current_context(void);
void set_current_context(struct context *context);
int check_context(const struct context *context);
int check_exclusive(int device);
void forget_contexts(void);

/* streams.c. Work runs without the mutex, on a thread of its stream's, with the stream's context current. */
struct event { struct context *context; struct queue *queue; uint64_t ticket; };

#define THREADS_STREAM ((void *)2)

void enqueue(void *stream, void (*function)(void *), void *argument);
void await_stream(void *stream);
void await_context(struct context *context);
bool any_work(void);
void forget_streams(void);

/* graphs.c */
int graph_begin(void *stream);
int graph_end(void *stream, void **graph, bool spoilt);

/* saving.c */
int save_memory(void);
int restore_memory(const struct request *request);

#pragma GCC visibility pop

int cuEventCreate(struct event **event, unsigned flags);
