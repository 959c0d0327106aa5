/* The command line of NVIDIA's cuda-checkpoint. */
#include "fake.h"

#include <stdlib.h>
#include <string.h>

static const char *option(char **argv, const char *name, const char *otherwise)
{
	for (; *argv; argv++)
		if (!strcmp(*argv, name))
			return argv[1];
	return otherwise;
}

static unsigned parse_map(const char *text, struct gpu_pair *pairs)
{
	unsigned char *bytes = (unsigned char *)pairs;
	size_t count = 0;
	for (; *text; text++)
		if (!strchr("GPU-=,", *text) && sscanf(text++, "%2hhx", &bytes[count++]) != 1)
			exit(2);
	return count / sizeof *pairs;
}

/* It takes no timeout and no device map. */
static int toggle(int pid)
{
	char none[64] = "";
	int state, result = cuCheckpointProcessGetState(pid, &state);

	if (result)
		return result;
	if (state == RUNNING)
		return cuCheckpointProcessLock(pid, &(struct lock_args){ 0 }) ?: cuCheckpointProcessCheckpoint(pid, none);
	if (state == CHECKPOINTED)
		return cuCheckpointProcessRestore(pid, &(struct restore_args){ 0 }) ?: cuCheckpointProcessUnlock(pid, none);
	return ILLEGAL_STATE;
}

int main(int argc, char **argv)
{
	static const char *const states[] = { "running", "locked", "checkpointed", "failed" };
	static struct gpu_pair pairs[64];
	const char *action = option(argv, "--action", "get the state of"), *text;
	int pid = atoi(option(argv, "--pid", "0")), state, result;
	struct lock_args lock = { .timeout_ms = atoi(option(argv, "--timeout", "0")) };
	struct restore_args restore = { .pairs = pairs, .count = parse_map(option(argv, "--device-map", ""), pairs) };
	char none[64] = "";

	if (argc < 4)
		return 2;
	fake_count_start(pid);
	for (int i = 1; i < argc; i++)
		if (!strcmp(argv[i], "--toggle"))
			action = "toggle";
	if (!strcmp(action, "toggle"))
		result = toggle(pid);
	else if (!strcmp(action, "lock"))
		result = cuCheckpointProcessLock(pid, &lock);
	else if (!strcmp(action, "checkpoint"))
		result = cuCheckpointProcessCheckpoint(pid, none);
	else if (!strcmp(action, "restore"))
		result = cuCheckpointProcessRestore(pid, &restore);
	else if (!strcmp(action, "unlock"))
		result = cuCheckpointProcessUnlock(pid, none);
	else if (!(result = cuCheckpointProcessGetState(pid, &state)))
		puts(states[state]);
	cuGetErrorString(result, &text);
	if (result)
		fprintf(stderr, "Could not %s process ID %d: \"%s\"\n", action, pid, text);
	return result != OK;
}
