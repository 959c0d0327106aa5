/*
 * Preloaded into a stock program that runs a fixed number of rounds, so that it is still in the middle
 * of them however long a test takes. From its first connection until $FINISH exists, it is put to
 * sleep wherever it happens to be after each tick of processor time, as a busy scheduler might.
 * It also sleeps before it reads a completion event, so checkpoints find events that are yet unread.
 */
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <rdma/rdma_cma.h>
#include <signal.h>
#include <sys/time.h>

#include "link.h"

static bool slept(long milliseconds)
{
	static volatile bool finished;

	finished = finished || !access(getenv("FINISH"), F_OK);
	if (!finished)
		nanosleep(&(struct timespec){ .tv_nsec = milliseconds * 1000000 }, NULL);
	return !finished;
}

/* It repeats, because CRIU drops a single shot that is just about to fire. */
static void set_timer(long microseconds)
{
	setitimer(ITIMER_PROF, &(struct itimerval){ { .tv_usec = 50000 }, { .tv_usec = microseconds } }, NULL);
}

static void doze(int number)
{
	const int error = errno;

	set_timer(slept(500) ? 1000 : 0);
	/* Drops a tick that a thread waiting for this one has used up, or this one would never go on. */
	signal(number, SIG_IGN);
	signal(number, doze);
	errno = error;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask)
{
	__typeof__(ibv_modify_qp) *next = dlsym(RTLD_NEXT, "ibv_modify_qp");
	const int result = next(qp, attr, mask);

	if (mask & IBV_QP_STATE && attr->qp_state == IBV_QPS_RTS) {
		signal(SIGPROF, doze);
		set_timer(200000);
	}
	return result;
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **context)
{
	__typeof__(ibv_get_cq_event) *next = dlsym(RTLD_NEXT, "ibv_get_cq_event");

	slept(300);
	return next(channel, cq, context);
}

/* perftest connects a second time without waiting for its server to listen again, and hangs if refused. */
static const char *next_listen_mark(char path[PATH_MAX])
{
	static int count;

	if (strncmp(program_invocation_short_name, "ib_", 3))
		return NULL;
	snprintf(path, PATH_MAX, "%s.%s.%d", getenv("FINISH"), program_invocation_short_name, ++count);
	return path;
}

int rdma_listen(struct rdma_cm_id *id, int backlog)
{
	__typeof__(rdma_listen) *next = dlsym(RTLD_NEXT, "rdma_listen");
	const int result = next(id, backlog);
	char path[PATH_MAX];

	if (!result && next_listen_mark(path))
		close(creat(path, 0644));
	return result;
}

int rdma_connect(struct rdma_cm_id *id, struct rdma_conn_param *parameters)
{
	__typeof__(rdma_connect) *next = dlsym(RTLD_NEXT, "rdma_connect");
	char path[PATH_MAX];

	if (next_listen_mark(path))
		while (access(path, F_OK))
			usleep(100000);
	return next(id, parameters);
}
