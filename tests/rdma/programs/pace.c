/*
 * Preloaded into a stock program that runs a fixed number of rounds, so that it is still in the middle
 * of them however long a test takes. From its first connection until $FINISH exists, it is put to
 * sleep wherever it happens to be after each tick of processor time, as a busy scheduler might.
 */
#include <dlfcn.h>
#include <signal.h>
#include <sys/time.h>

#include "link.h"

static const char *finish;

static void doze(int signal)
{
	const int error = errno;

	(void)signal;
	if (access(finish, F_OK)) {
		nanosleep(&(struct timespec){ .tv_nsec = 500000000 }, NULL);
		setitimer(ITIMER_PROF, &(struct itimerval){ .it_value.tv_usec = 1000 }, NULL);
	}
	errno = error;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask)
{
	__typeof__(ibv_modify_qp) *next = dlsym(RTLD_NEXT, "ibv_modify_qp");
	const int result = next(qp, attr, mask);

	if (mask & IBV_QP_STATE && attr->qp_state == IBV_QPS_RTS) {
		finish = getenv("FINISH");
		signal(SIGPROF, doze);
		setitimer(ITIMER_PROF, &(struct itimerval){ .it_value.tv_usec = 200000 }, NULL);
	}
	return result;
}
