/* A process's state from cuInit on, and the driver's thread in it, which serves the checkpoint calls. */
#include "driver.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/uio.h>
#include <time.h>

pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
bool initialised, restored;
__thread bool runs_a_stream;
static bool locking;
static int requests;

int enter(void)
{
	pthread_mutex_lock(&mutex);
	while (initialised && !runs_a_stream && (locking || MAILBOX->state != RUNNING))
		pthread_cond_wait(&changed, &mutex);
	return initialised ? OK : NOT_INITIALIZED;
}

void leave(const int *entered __attribute__((unused))) { pthread_mutex_unlock(&mutex); }

/* Without the mutex, since it may hang. */
int fault_at(const char *point) { return initialised ? injected(point, MAILBOX->rank, getpid()) : OK; }

void gpu_fault(const char *what, uintptr_t address)
{
	append_line("xids", "%d %s at %#lx", getpid(), what, address);
	fprintf(stderr, "fake GPU: %s at %#lx\n", what, address);
	abort();
}

bool read_mailbox(int pid, struct mailbox *copy)
{
	struct iovec here = { copy, sizeof *copy }, there = { MAILBOX, sizeof *copy };
	return process_vm_readv(pid, &here, 1, &there, 1, 0) == sizeof *copy && copy->magic == MAGIC;
}

void start_thread(void *(*run)(void *), void *argument, const char *name)
{
	pthread_t thread;
	sigset_t all, old;

	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &old);
	if (pthread_create(&thread, NULL, run, argument))
		abort();
	pthread_sigmask(SIG_SETMASK, &old, NULL);
	pthread_setname_np(thread, name);
	pthread_detach(thread);
}

static int lock(unsigned timeout_ms)
{
	struct timespec deadline;
	clock_gettime(CLOCK_MONOTONIC, &deadline);
	long long nanoseconds = deadline.tv_nsec + (timeout_ms ? timeout_ms : UINT32_MAX) * 1000000LL;
	deadline = (struct timespec){ deadline.tv_sec + nanoseconds / 1000000000, nanoseconds % 1000000000 };
	locking = true;
	while (any_work() && !pthread_cond_clockwait(&changed, &mutex, CLOCK_MONOTONIC, &deadline))
		;
	locking = false;
	return any_work() ? NOT_READY : OK;
}

static int perform(const struct request *request)
{
	static const int from[] = { RUNNING, LOCKED, CHECKPOINTED, LOCKED };
	static const int to[] = { LOCKED, CHECKPOINTED, LOCKED, RUNNING };
	const int action = request->action;

	if (action == BREAK) {
		MAILBOX->state = FAILED;
		return UNKNOWN;
	}
	if (MAILBOX->state != from[action])
		return ILLEGAL_STATE;
	int result = action == LOCK	  ? lock(request->timeout_ms) :
		     action == CHECKPOINT ? save_memory() :
		     action == RESTORE	  ? restore_memory(request) : OK;
	if (!result)
		MAILBOX->state = to[action];
	return result;
}

static void *serve(void *unused)
{
	struct request request;
	while (read(requests, &request, sizeof request) == sizeof request) {
		pthread_mutex_lock(&mutex);
		MAILBOX->result = perform(&request);
		__atomic_store_n(&MAILBOX->answered, request.ticket, __ATOMIC_RELEASE);
		pthread_cond_broadcast(&changed);
		pthread_mutex_unlock(&mutex);
	}
	return unused;
}

/* In CUDA's order, which has the fastest GPU first by default. */
static bool numbered_gpu(unsigned ordinal, char uuid[UUID_TEXT])
{
	const bool by_bus = !strcmp(getenv("CUDA_DEVICE_ORDER") ?: "", "PCI_BUS_ID");

	for (int first = 1; first >= 0; first--)
		for (unsigned i = 0; gpu_uuid(i, uuid); i++)
			if ((by_bus || gpu_is_faster(uuid)) == first && !ordinal--)
				return true;
	return false;
}

/* An ordinal, or the beginning of a UUID. */
static bool find_gpu(const char *word, size_t length, char uuid[UUID_TEXT])
{
	if (*word >= '0' && *word <= '9')
		return numbered_gpu(atoi(word), uuid);
	for (unsigned i = 0; length && gpu_uuid(i, uuid); i++)
		if (!strncmp(uuid, word, length))
			return true;
	return false;
}

/* The list ends at the first word that names no GPU. */
static void find_devices(struct mailbox *box)
{
	const char *word = getenv("CUDA_VISIBLE_DEVICES") ?: "0,1,2,3,4,5,6,7";
	char uuid[UUID_TEXT];

	for (size_t length; box->device_count < MOST_GPUS && find_gpu(word, length = strcspn(word, ","), uuid);) {
		strcpy(box->devices[box->device_count++].uuid, uuid);
		word += length + (word[length] == ',');
	}
}

static int initialise(void)
{
	struct mailbox box = { .rank = getenv("RANK") ? atoi(getenv("RANK")) : NO_RANK };
	int ends[2];

	find_devices(&box);
	note_reachable();
	if (!box.device_count)
		return NO_DEVICE;
	if (mmap(MAILBOX, sizeof box, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0) !=
		    MAILBOX || pipe2(ends, O_CLOEXEC))
		return OPERATING_SYSTEM;
	madvise(MAILBOX, sizeof box, MADV_DONTFORK);
	prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
	requests = ends[0];
	box.request_fd = ends[1];
	strcpy(box.folder, driver_folder());
	*MAILBOX = box;
	start_thread(serve, NULL, "cuda00001400006");
	initialised = true;
	MAILBOX->magic = MAGIC;
	return OK;
}

ENTRY(cuInit, unsigned flags)
{
	pthread_mutex_lock(&mutex);
	int result = flags ? INVALID_VALUE : initialised ? OK : initialise();
	pthread_mutex_unlock(&mutex);
	return result;
}

/* A child has none of its parent's GPU state. */
static void in_child(void)
{
	pthread_mutex_init(&mutex, NULL);
	pthread_cond_init(&changed, NULL);
	initialised = restored = locking = false;
	memories = NULL;
	mappings = NULL;
	reservations = pinned = NULL;
	forget_contexts();
	forget_streams();
}

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(NULL, NULL, in_child); }
