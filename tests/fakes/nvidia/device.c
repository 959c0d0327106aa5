/* The part inside a job: one stream, and device memory that is a file outside the process. */
#include "fake.h"

#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

#define DEVICE ((char *)MAILBOX + (1UL << 30))
#define CHUNK (2UL << 20)

struct work { void (*function)(void *); void *argument; struct work *next; };

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static struct work *first, **last = &first;
static bool locking, spoilt;
static _Atomic uint64_t begun, finished;
static size_t allocated;
static char device_file[600], *host_copy;
static int requests, owner, own_device;

/* A call that starts here waits while the process is locked. */
static void enter(void)
{
	pthread_mutex_lock(&mutex);
	while (locking || MAILBOX->state != RUNNING)
		pthread_cond_wait(&changed, &mutex);
}

static int leave(void)
{
	pthread_cond_broadcast(&changed);
	pthread_mutex_unlock(&mutex);
	return OK;
}

static void map_device(void)
{
	if (!*device_file) {
		snprintf(device_file, sizeof device_file, "%s/memory/XXXXXX", MAILBOX->folder);
		close(mkstemp(device_file));
	}
	int fd = open(device_file, O_RDWR);
	if (ftruncate(fd, allocated) ||
	    mmap(DEVICE, allocated, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0) == MAP_FAILED)
		abort();
	madvise(DEVICE, allocated, MADV_DONTFORK);
	close(fd);
	MAILBOX->device_bytes = allocated;
}

static void copy(char *to, const char *from)
{
	for (size_t at = 0; at < allocated; at += CHUNK)
		memcpy(to + at, from + at, CHUNK);
}

static int lock(unsigned timeout_ms)
{
	struct timespec deadline;
	clock_gettime(CLOCK_MONOTONIC, &deadline);
	long long nanoseconds = deadline.tv_nsec + (timeout_ms ? timeout_ms : UINT32_MAX) * 1000000LL;
	deadline = (struct timespec){ deadline.tv_sec + nanoseconds / 1000000000, nanoseconds % 1000000000 };
	locking = true;
	while (first && !pthread_cond_clockwait(&changed, &mutex, CLOCK_MONOTONIC, &deadline))
		;
	locking = false;
	return first ? NOT_READY : OK;
}

static int perform(const struct request *request)
{
	static const int from[] = { RUNNING, LOCKED, CHECKPOINTED, LOCKED };
	static const int to[] = { LOCKED, CHECKPOINTED, LOCKED, RUNNING };

	if (request->action == BREAK) {
		MAILBOX->state = FAILED;
		return UNKNOWN;
	}
	if (MAILBOX->state != from[request->action])
		return ILLEGAL_STATE;
	if (request->action == LOCK && lock(request->timeout_ms))
		return NOT_READY;
	if (request->action == CHECKPOINT) {
		host_copy = mmap(NULL, allocated, PROT_READ | PROT_WRITE,
				 MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
		copy(host_copy, DEVICE);
		munmap(DEVICE, allocated);
		unlink(device_file);
		*device_file = 0;
		MAILBOX->device_bytes = 0;
	}
	if (request->action == RESTORE) {
		map_device();
		copy(DEVICE, host_copy);
		munmap(host_copy, allocated);
		strcpy(MAILBOX->gpu, request->gpu);
	}
	MAILBOX->state = to[request->action];
	return OK;
}

static void *serve(void *unused)
{
	struct request request;
	pthread_setname_np(pthread_self(), "cuda00001400006");
	while (read(requests, &request, sizeof request) == sizeof request) {
		pthread_mutex_lock(&mutex);
		MAILBOX->result = perform(&request);
		__atomic_store_n(&MAILBOX->answered, request.ticket, __ATOMIC_RELEASE);
		leave();
	}
	return unused;
}

static void *run_stream(void *unused)
{
	pthread_mutex_lock(&mutex);
	for (;;) {
		while (!first)
			pthread_cond_wait(&changed, &mutex);
		struct work *work = first;
		pthread_mutex_unlock(&mutex);
		work->function(work->argument);
		pthread_mutex_lock(&mutex);
		if (!(first = work->next))
			last = &first;
		free(work);
		finished++;
		pthread_cond_broadcast(&changed);
	}
	return unused;
}

int cuInit(unsigned flags) { return flags ? INVALID_VALUE : OK; }

int cuDevicePrimaryCtxRetain(void **context, int device)
{
	char uuid[UUID_TEXT];
	int ends[2];
	pthread_t thread;
	sigset_t all, old;

	if (!gpu_uuid(device, uuid))
		return NO_DEVICE;
	if (owner == getpid())
		return *context = MAILBOX, device == own_device ? OK : INVALID_VALUE;
	*context = mmap(MAILBOX, sizeof *MAILBOX, PROT_READ | PROT_WRITE,
			MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0);
	if (*context != MAILBOX || pipe2(ends, O_CLOEXEC))
		return OPERATING_SYSTEM;
	madvise(MAILBOX, sizeof *MAILBOX, MADV_DONTFORK);
	prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
	requests = ends[0];
	MAILBOX->request_fd = ends[1];
	MAILBOX->rank = atoi(getenv("RANK") ?: "0");
	strcpy(MAILBOX->folder, driver_folder());
	strcpy(MAILBOX->gpu, uuid);
	allocated = CHUNK; /* A context takes memory too. */
	map_device();
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &old);
	pthread_create(&thread, NULL, serve, NULL);
	pthread_create(&thread, NULL, run_stream, NULL);
	pthread_sigmask(SIG_SETMASK, &old, NULL);
	owner = getpid();
	own_device = device;
	MAILBOX->magic = MAGIC;
	return OK;
}

int cuCtxSetCurrent(void *context) { return !context || context == MAILBOX ? OK : INVALID_VALUE; }

int cuMemAlloc_v2(char **pointer, size_t size)
{
	enter();
	*pointer = DEVICE + allocated;
	allocated += (size + CHUNK - 1) / CHUNK * CHUNK;
	map_device();
	return leave();
}

int cuMemcpy(void *to, const void *from, size_t size)
{
	enter();
	memcpy(to, from, size);
	return leave();
}

int cuLaunchHostFunc(void *stream, void (*function)(void *), void *argument)
{
	if (stream)
		return INVALID_VALUE;
	enter();
	*last = malloc(sizeof **last);
	**last = (struct work){ function, argument, NULL };
	last = &(*last)->next;
	begun++;
	return leave();
}

int cuCtxSynchronize(void)
{
	enter();
	while (first)
		pthread_cond_wait(&changed, &mutex);
	return leave();
}

int cuStreamSynchronize(void *stream) { return stream ? INVALID_VALUE : cuCtxSynchronize(); }

int cuDeviceGetCount(int *count)
{
	char uuid[UUID_TEXT];
	for (*count = 0; gpu_uuid(*count, uuid); ++*count)
		;
	return OK;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active)
{
	*flags = 0;
	*active = owner == getpid() && device == own_device;
	return OK;
}

int cuDevicePrimaryCtxRelease_v2(int device) { return device == own_device ? OK : INVALID_VALUE; }

/* As in the real driver, a query does not wait for the lock, and faults once the GPU's memory is gone. */
static int query(uint64_t awaited)
{
	(void)*(volatile char *)DEVICE;
	return finished >= awaited ? OK : NOT_READY;
}

int cuStreamQuery(void *stream) { return stream ? INVALID_VALUE : query(begun); }

int cuEventQuery(uint64_t *event) { return query(*event); }

int cuEventCreate(uint64_t **event) { return (*event = calloc(1, sizeof **event)) ? OK : UNKNOWN; }

int cuEventDestroy_v2(uint64_t *event) { return free(event), OK; }

int cuEventRecord(uint64_t *event)
{
	enter();
	*event = begun;
	return leave();
}

/* Like any wait for the whole context, it spoils a capture. */
int cuCtxRecordEvent(void *context, uint64_t *event)
{
	spoilt = true;
	return context == MAILBOX ? cuEventRecord(event) : INVALID_VALUE;
}

int cuStreamBeginCapture_v2(void) { return spoilt = false, OK; }

int cuStreamEndCapture(void) { return spoilt ? CAPTURE_INVALIDATED : OK; }
