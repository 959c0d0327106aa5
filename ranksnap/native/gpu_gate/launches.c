/*
 * An uncounted launch is followed on its stream by a store to host memory, which clears its mark. So anyone can
 * see what has ended without a call of the driver, which could block behind the very kernel that it asks about.
 */
#include "launches.h"

#include <pthread.h>
#include <sys/mman.h>

#include "calls.h"

#pragma weak ranksnap_cut_counts
#pragma weak ranksnap_cut_launch
#pragma weak ranksnap_cut_launched
#pragma weak ranksnap_cut_captures

#define MARKS 4096 /* a stream takes about a thousand launches before the next one blocks */

enum { PORTABLE = 1, MAPPED = 2, RELAXED_CAPTURE = 2 };

int cuMemHostRegister_v2(void *memory, size_t size, unsigned flags);
int cuMemHostGetDevicePointer_v2(uintptr_t *address, void *memory, unsigned flags);
int cuStreamWriteValue32_v2(void *stream, uintptr_t address, uint32_t value, unsigned flags);
int cuThreadExchangeStreamCaptureMode(int *mode);

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic uint32_t *_Atomic marks;
static const void *_Atomic streams[MARKS];
static unsigned next;

static bool make_marks(void)
{
	void *memory = mmap(NULL, MARKS * sizeof(*marks), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	if (memory == MAP_FAILED)
		return false;
	madvise(memory, MARKS * sizeof(*marks), MADV_DONTFORK); /* a copy on write would part it from the GPU's page */
	marks = memory;
	return true;
}

/* The registration ends with its context. Another thread's capture would forbid it, but for the mode. */
static bool marks_address(uintptr_t *address)
{
	int mode = RELAXED_CAPTURE;

	if (!CU(cuMemHostGetDevicePointer_v2, address, marks, 0))
		return true;
	CU(cuThreadExchangeStreamCaptureMode, &mode);
	CU(cuMemHostRegister_v2, marks, MARKS * sizeof(*marks), PORTABLE | MAPPED);
	CU(cuThreadExchangeStreamCaptureMode, &mode);
	return !CU(cuMemHostGetDevicePointer_v2, address, marks, 0);
}

static int claim(const void *stream)
{
	LOCKED(&lock);
	for (int tries = marks || make_marks() ? MARKS : 0; tries--;)
		if (!marks[next = (next + 1) % MARKS]) {
			streams[next] = stream;
			marks[next] = 1;
			return next;
		}
	return -1;
}

/* A kernel that goes without a mark is still waited for by the gate's drain. */
static void follow(void *stream)
{
	const int index = claim(stream);
	uintptr_t address;

	if (index >= 0 && (!marks_address(&address) ||
			   CU(cuStreamWriteValue32_v2, stream, address + index * sizeof(*marks), 0, 0)))
		marks[index] = 0;
}

unsigned ranksnap_gate_backlog(const void *const *stream)
{
	unsigned count = 0;

	for (int index = 0; marks && index < MARKS; index++)
		count += marks[index] && (!stream || streams[index] == *stream);
	return count;
}

void launch_begin(const struct launch *launch)
{
	const bool exempt = gate_self->place == EXEMPT;

	if (!ranksnap_cut_launch)
		return;
	if (!exempt)
		gate_self->place = OUTSIDE;
	ranksnap_cut_launch(launch->works, launch->count, launch->uncounted, launch->stream);
	if (!exempt)
		gate_admit(gate_self->entry, gate_self->return_address);
}

int launch_end(const struct launch *launch, int status)
{
	if (!ranksnap_cut_launched)
		return status;
	if (!status && launch->uncounted)
		follow(launch->stream);
	ranksnap_cut_launched(launch->works, status ? launch->count : 0);
	return status;
}

void launches_note_captures(int change)
{
	if (ranksnap_cut_captures)
		ranksnap_cut_captures(change);
}

bool launch_is_counted(void)
{
	return !ranksnap_cut_counts || ranksnap_cut_counts(gate_self->return_address);
}

static void in_child(void)
{
	pthread_mutex_init(&lock, NULL);
	marks = NULL;
}

__attribute__((constructor)) static void watch_forks(void)
{
	pthread_atfork(NULL, NULL, in_child);
}
