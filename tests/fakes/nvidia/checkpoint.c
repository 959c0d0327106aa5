/* The checkpoint calls, with the faults that a test has asked for in the driver's folder. */
#include "fake.h"

#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <unistd.h>

static const char *const actions[] = { "lock", "checkpoint", "restore", "unlock" };

int cuGetErrorString(int error, const char **text)
{
	*text = error == NOT_INITIALIZED  ? "initialization error" :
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

static bool fault_is(const char *kind, int action, int rank)
{
	char name[64], text[16] = "";
	snprintf(name, sizeof name, "faults/%s.%d", actions[action], rank);
	FILE *file = open_in_folder(name, "r");
	if (!file)
		return false;
	bool found = fgets(text, sizeof text, file) && !strcmp(text, kind);
	fclose(file);
	return found;
}

static int call(int pid, struct request request)
{
	struct mailbox box;
	int action = request.action;

	if (!read_mailbox(pid, &box))
		return NOT_INITIALIZED;
	FILE *log = open_in_folder("calls", "a");
	fprintf(log, "%d %s\n", box.rank, actions[action]);
	fclose(log);

	while (fault_is("hang", action, box.rank))
		usleep(10000);
	if (fault_is("fail", action, box.rank))
		return UNKNOWN;
	if (fault_is("timeout", action, box.rank)) {
		usleep(request.timeout_ms * 1000);
		return NOT_READY;
	}
	if (fault_is("kill", action, box.rank)) {
		kill(pid, SIGKILL);
		while (read_mailbox(pid, &box))
			usleep(1000);
		return OPERATING_SYSTEM;
	}
	if (fault_is("break", action, box.rank))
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

static char *format_uuid(const unsigned char bytes[16], char text[UUID_TEXT])
{
	char *at = stpcpy(text, "GPU");
	for (int i = 0; i < 16; i++)
		at += sprintf(at, i == 0 || i == 4 || i == 6 || i == 8 || i == 10 ? "-%02x" : "%02x", bytes[i]);
	return text;
}

int cuCheckpointProcessRestore(int pid, struct restore_args *args)
{
	struct request request = { .action = RESTORE };
	struct mailbox box;
	char uuid[UUID_TEXT];

	if (!read_mailbox(pid, &box))
		return NOT_INITIALIZED;
	strcpy(request.gpu, box.gpu);
	for (unsigned i = 0; i < args->count; i++)
		if (!strcmp(format_uuid(args->pairs[i].from, uuid), box.gpu))
			format_uuid(args->pairs[i].to, request.gpu);
	for (unsigned i = 0; gpu_uuid(i, uuid); i++)
		if (!strcmp(uuid, request.gpu))
			return call(pid, request);
	return INVALID_VALUE;
}
