#include "gate.h"

#include <errno.h>
#include <inttypes.h>
#include <linux/membarrier.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "loaded.h"
#include "requests.h"
#include "table.h"

_Atomic enum mode gate_mode;
__thread struct thread *gate_self;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static pthread_key_t key;
static struct thread *threads;
static uint64_t calls_of_ended_threads;
static int props;
static bool idle, absent;
static const char *_Atomic fault;

/* A later destructor may call the driver, and the thread is then enrolled again. */
static void retire(void *self)
{
	struct thread **link = &threads;

	pthread_mutex_lock(&lock);
	while (*link != self)
		link = &(*link)->next;
	calls_of_ended_threads += (*link)->calls;
	*link = (*link)->next;
	pthread_mutex_unlock(&lock);
	gate_self = NULL;
	free(self);
}

/* The child's first call starts its own listener, and waits there if a checkpoint is under way. */
static void in_child(void)
{
	pthread_mutex_init(&lock, NULL);
	pthread_cond_init(&changed, NULL);
	pthread_setspecific(key, NULL);
	threads = gate_self = NULL;
	calls_of_ended_threads = props = 0;
	idle = absent = false;
	gate_mode = OPEN;
}

void gate_prepare(void)
{
	if (pthread_key_create(&key, retire) || pthread_atfork(NULL, NULL, in_child))
		gate_fault("it cannot follow the process's threads");
}

/* On the heap, because a thread can end without its destructor's having run. */
static void enroll(void)
{
	struct thread *self = enough(calloc(1, sizeof(*self)));

	pthread_setspecific(key, self);
	LOCKED(&lock);
	self->next = threads;
	threads = gate_self = self;
}

void gate_exempt_thread(void)
{
	static __thread struct thread exempt;

	exempt.place = EXEMPT;
	gate_self = &exempt;
}

/* NCCL's kernels wait for its proxy threads. What it would start anew is held at the NCCL cut. */
static enum place place_for(const struct gate_entry *entry, const void *caller)
{
	if (gate_mode == OPEN || props)
		return INSIDE;
	if (gate_mode == DRAINING && (entry->guest || is_in_library(caller, "libnccl.so.2")))
		return GUEST;
	return OUTSIDE;
}

struct thread *gate_admit(const struct gate_entry *entry, const void *caller)
{
	const int error = errno;
	int cancellation;

	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancellation);
	if (!gate_self) {
		requests_listen();
		enroll();
	}
	pthread_mutex_lock(&lock);
	while ((gate_self->place = place_for(entry, caller)) == OUTSIDE)
		pthread_cond_wait(&changed, &lock);
	pthread_mutex_unlock(&lock);
	pthread_setcancelstate(cancellation, NULL);
	errno = error;
	return gate_self;
}

void gate_prop_open(int change)
{
	LOCKED(&lock);
	props += change;
	pthread_cond_broadcast(&changed);
}

static void set_mode(enum mode mode)
{
	LOCKED(&lock);
	gate_mode = mode;
	pthread_cond_broadcast(&changed);
}

static const char *awaited(void)
{
	LOCKED(&lock);
	if (props)
		return "a stream capture";
	for (const struct thread *thread = threads; thread; thread = thread->next) {
		const enum place place = thread->place;
		const struct gate_entry *entry = thread->entry;

		if (place == INSIDE || (place == GUEST && gate_mode == CLOSED))
			return entry && entry->name ? entry->name : "a call of the driver";
	}
	return NULL;
}

static void fence(int command)
{
	if (syscall(SYS_membarrier, command, 0, 0))
		gate_fault("the process may not call membarrier");
}

void gate_warm_up(void)
{
	fence(MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED);
}

/* It polls, so that a thread which leaves the driver has nobody to wake. */
bool gate_settle(enum mode mode, int64_t deadline, struct control_text *why)
{
	if (gate_mode < mode)
		set_mode(mode);
	gate_warm_up();
	fence(MEMBARRIER_CMD_PRIVATE_EXPEDITED);
	for (;; nap(POLL_MICROSECONDS)) {
		const char *what = awaited();

		if (!what)
			return true;
		if (deadline_in(0) >= deadline) {
			control_printf(why, "%s", what);
			return false;
		}
	}
}

bool gate_open(void)
{
	LOCKED(&lock);
	if (absent)
		return false;
	idle = false;
	gate_mode = OPEN;
	pthread_cond_broadcast(&changed);
	return true;
}

void gate_note_idle(void)
{
	LOCKED(&lock);
	idle = !fault;
}

bool gate_is_idle(void)
{
	LOCKED(&lock);
	return idle;
}

bool gate_begin_absence(void)
{
	LOCKED(&lock);
	return absent = idle;
}

void gate_end_absence(void)
{
	LOCKED(&lock);
	absent = false;
}

void gate_fault(const char *reason)
{
	fault = reason;
}

void gate_report(struct control_text *answer)
{
	uint64_t calls;

	pthread_mutex_lock(&lock);
	calls = calls_of_ended_threads;
	for (const struct thread *thread = threads; thread; thread = thread->next)
		calls += thread->calls;
	pthread_mutex_unlock(&lock);
	control_printf(answer, "calls %" PRIu64 "\n", calls);
	if (fault)
		control_printf(answer, "fault %s\n", fault);
}
