/*
 * ranksnap/node/gpu/gate.py is the keeper's end.
 *
 *   survey              holds nothing
 *   drain MILLISECONDS  hold new work, and wait for captures, blocking calls and the GPUs
 *   close MILLISECONDS  hold every call, and wait for those that have begun
 *   open                let all calls go on. It fails while GPU memory is absent
 *
 * `busy` names what has not ended, and leaves the gate open. `ok` has the lines of gate_report,
 * sharing_report and owning_report. A process that owns its memory adds `owns running`, or `owns idle` once
 * it is ready to part with it.
 */
#include "requests.h"

#include <string.h>

#include "gate.h"
#include "idle.h"
#include "owning.h"
#include "sharing.h"

#define VERSION 2

static enum idleness await_gpu(int64_t deadline, struct control_text *why)
{
	const enum idleness found = idle_await(deadline);

	if (found == BUSY)
		control_printf(why, "the work on its streams");
	return found;
}

static bool drain(int64_t deadline, struct control_text *why)
{
	if (gate_mode == CLOSED)
		return true; /* and the driver may be locked */
	return gate_settle(DRAINING, deadline, why) && await_gpu(deadline, why) != BUSY;
}

/* Guests may have given the GPU more work. Unless memory is owned, the driver's lock waits for that. */
static bool close_gate(int64_t deadline, struct control_text *why)
{
	const bool repeat = gate_mode == CLOSED;
	enum idleness found;

	if (!gate_settle(CLOSED, deadline, why))
		return false;
	if (repeat || !owning_decided())
		return true;
	if ((found = await_gpu(deadline, why)) == IDLE)
		gate_note_idle();
	return found != BUSY;
}

static enum control_status handle(const char *verb, char *body, struct control_text *answer)
{
	uint64_t milliseconds;
	const int64_t deadline = deadline_in(control_number(&body, &milliseconds) ? (uint32_t)milliseconds : 0);
	bool settled = true, opened = true;

	if (!strcmp(verb, "drain"))
		settled = drain(deadline, answer);
	else if (!strcmp(verb, "close"))
		settled = close_gate(deadline, answer);
	else if (!strcmp(verb, "open"))
		opened = gate_open();
	else if (!strcmp(verb, "survey"))
		gate_warm_up();
	else
		return CONTROL_UNKNOWN;
	if (!settled) {
		gate_open();
		return CONTROL_BUSY;
	}
	if (!opened) {
		control_printf(answer, "its gate stays closed, because its GPU memory is not mapped");
		return CONTROL_FAILED;
	}
	gate_report(answer);
	sharing_report(answer);
	owning_report(answer);
	if (owning_decided())
		control_printf(answer, "owns %s\n", gate_is_idle() ? "idle" : "running");
	return CONTROL_OK;
}

/* If this fails the job still runs, and preflight finds a CUDA context that no gate answers for. */
void requests_listen(void)
{
	control_start("gate", VERSION, handle);
}
