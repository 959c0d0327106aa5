#include "gate.h"

#include <stdio.h>

#include "hosts.h"
#include "ids.h"
#include "requests.h"

#define LIBRARY_VERSION 1

enum phase phase;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static unsigned stepped_out;
static bool tables_loaded;
static __thread int cancel_state;
static __thread bool held;

void gate_lock(void)
{
	/* A thread cancelled in one of the system calls that we make would never unlock. */
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
	pthread_mutex_lock(&mutex);
	held = true;
}

bool gate_is_held(void)
{
	return held;
}

void gate_leave(void)
{
	int error = errno;

	held = false;
	pthread_mutex_unlock(&mutex);
	pthread_setcancelstate(cancel_state, NULL);
	errno = error;
}

static void in_child(void)
{
	disown_all();
	pthread_cond_init(&changed, NULL);
	phase = RUNNING;
	stepped_out = 0;
	tables_loaded = false;
	gate_leave();
}

static void watch_forks(void)
{
	pthread_atfork(gate_lock, gate_leave, in_child);
}

void gate_enter(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, watch_forks);
	/* If this fails the job still runs, and preflight finds a device that no library answers for. */
	control_start("verbs", LIBRARY_VERSION, handle_request);
	gate_lock();
	while (phase == SEALED)
		pthread_cond_wait(&changed, &mutex);
	if (UNLIKELY(!tables_loaded)) {
		tables_loaded = true;
		if (!aliases_load() || !ids_load() || !hosts_load())
			fprintf(stderr, "ranksnap: cannot read the RDMA id tables in %s\n", control_folder());
	}
}

void gate_wait(void)
{
	do
		pthread_cond_wait(&changed, &mutex);
	while (phase == SEALED);
}

void gate_step_out(void)
{
	stepped_out++;
	pthread_mutex_unlock(&mutex);
}

void gate_step_in(void)
{
	int error = errno;

	pthread_mutex_lock(&mutex);
	if (!--stepped_out && phase == SEALED)
		pthread_cond_broadcast(&changed);
	errno = error;
}

void gate_set_phase(enum phase next)
{
	phase = next;
	while (phase == SEALED && stepped_out)
		pthread_cond_wait(&changed, &mutex);
	pthread_cond_broadcast(&changed);
}

bool gate_pause(long long deadline)
{
	if (deadline_in(0) >= deadline)
		return false;
	gate_leave();
	nap(500);
	gate_lock();
	return true;
}

void *must_have(void *memory)
{
	if (!memory) {
		fputs("ranksnap: out of memory while keeping an RDMA completion or event\n", stderr);
		abort();
	}
	return memory;
}

void spin_contended(spinlock *lock)
{
	for (unsigned tries = 1; atomic_load_explicit(lock, memory_order_relaxed) || !spin_try(lock); tries++)
		if (!(tries % 4096))
			nap(20); /* its holder is not running */
}
