/* The gate holds calls, but a thread uses host cuMem memory without one, as NCCL's proxy threads do. */
#include "parking.h"

#include <errno.h>
#include <signal.h>

#include "gate.h"

static struct sigaction jobs_own;
static atomic_bool parking;

/* A fault that has another cause comes again, to the job's own handler. */
static void park(int signal)
{
	const int error = errno;

	if (gate_self && gate_self->place == EXEMPT) /* the keeper may be waiting for this thread */
		sigaction(signal, &jobs_own, NULL);
	else
		while (parking)
			nap(1000);
	errno = error;
}

void parking_begin(void)
{
	if (!atomic_exchange(&parking, true))
		sigaction(SIGSEGV, &(struct sigaction){ .sa_handler = park, .sa_flags = SA_ONSTACK }, &jobs_own);
}

void parking_end(void)
{
	if (parking)
		sigaction(SIGSEGV, &jobs_own, NULL);
	parking = false;
}

__attribute__((constructor)) static void watch_forks(void)
{
	pthread_atfork(NULL, NULL, parking_end);
}
