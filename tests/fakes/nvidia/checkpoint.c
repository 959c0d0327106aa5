/* The checkpoint calls, with the faults that a test has asked for in the driver's folder. */
#include "driver.h"

#include <fcntl.h>
#include <string.h>
#include <unistd.h>

static const char *const actions[] = { "lock", "checkpoint", "restore", "unlock" };

ENTRY(cuGetErrorString, int error, const char **text)
{
	*text = error == NOT_INITIALIZED  ? "initialization error" :
		error == OUT_OF_MEMORY	  ? "out of memory" :
		error == NOT_SUPPORTED	  ? "operation not supported" :
		error == INVALID_CONTEXT  ? "invalid device context" :
		error == NO_DEVICE	  ? "no CUDA-capable device is detected" :
		error == DEVICE_UNAVAILABLE ? "CUDA-capable device(s) is/are busy or unavailable" :
		error == NOT_READY	  ? "device not ready" :
		error == ILLEGAL_STATE	  ? "the operation cannot be performed in the present state" :
		error == INVALID_VALUE	  ? "invalid argument" :
		error == OPERATING_SYSTEM ? "OS call failed or operation not supported on this OS" :
					    "unknown error";
	return OK;
}

static int send_request(int pid, struct request request)
{
	struct mailbox box;
	char path[64];

	if (!read_mailbox(pid, &box))
		return NOT_INITIALIZED;
	snprintf(path, sizeof path, "/proc/%d/fd/%d", pid, box.request_fd);
	request.ticket = box.answered + 1;
	int fd = open(path, O_WRONLY);
	bool sent = write(fd, &request, sizeof request) == sizeof request;
	close(fd);
	for (; sent && read_mailbox(pid, &box); usleep(500))
		if (box.answered >= request.ticket)
			return box.result;
	return OPERATING_SYSTEM;
}

static int call(int pid, struct request request)
{
	struct mailbox box;
	int action = request.action;

	if (!read_mailbox(pid, &box))
		return NOT_INITIALIZED;
	int rank = box.rank == NO_RANK ? 0 : box.rank;
	append_line("calls", "%d %s", rank, actions[action]);

	if (injected(actions[action], rank, pid))
		return read_mailbox(pid, &box) ? UNKNOWN : OPERATING_SYSTEM;
	if (fault_is("timeout", actions[action], rank)) {
		usleep(request.timeout_ms * 1000);
		return NOT_READY;
	}
	if (fault_is("break", actions[action], rank))
		request.action = BREAK;
	return send_request(pid, request);
}

int cuCheckpointProcessGetState(int pid, int *state)
{
	struct mailbox box;
	if (!read_mailbox(pid, &box))
		return NOT_INITIALIZED;
	*state = box.state;
	return OK;
}

int cuCheckpointProcessLock(int pid, struct lock_args *args)
{
	return call(pid, (struct request){ .action = LOCK, .timeout_ms = args->timeout_ms });
}

int cuCheckpointProcessCheckpoint(int pid, void *args)
{
	return args ? call(pid, (struct request){ .action = CHECKPOINT }) : INVALID_VALUE;
}

int cuCheckpointProcessUnlock(int pid, void *args)
{
	return args ? call(pid, (struct request){ .action = UNLOCK }) : INVALID_VALUE;
}

int cuCheckpointProcessRestore(int pid, struct restore_args *args)
{
	struct request request = { .action = RESTORE, .pair_count = args->count };

	if (args->count > MOST_GPUS)
		return INVALID_VALUE;
	for (unsigned i = 0; i < args->count; i++)
		request.pairs[i] = args->pairs[i];
	return call(pid, request);
}

void fake_count_start(int pid) { append_line("starts", "%d", pid); }
