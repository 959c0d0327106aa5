/* Takes the launches that the collectives library cannot see to its cut. See ../collectives/launches.h. */
#pragma once

#include "../collectives/launches.h"

#pragma GCC visibility push(hidden)

/*
 * For an observer, around its call of the driver. The thread leaves the gate while it waits at the cut, or the
 * gate could not close. `launch_end` passes the driver's status on.
 */
struct launch {
	const struct work *works;
	size_t count;
	bool uncounted;
	void *stream;
};

void launch_begin(const struct launch *launch);
int launch_end(const struct launch *launch, int status);

void launches_note_captures(int change);
/* Whether an NCCL kernel that is launched by the call that this thread is in has been counted. */
bool launch_is_counted(void);

#pragma GCC visibility pop
