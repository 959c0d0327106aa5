/* Interprocess events carry nothing here. As in the real driver, a context that has used one cannot be saved. */
#include "driver.h"

static int taint(void)
{
	CALL_IN_CONTEXT;
	current_context()->memory->unsavable = true;
	return OK;
}

ENTRY(cuIpcGetEventHandle, void *handle, struct event *event) { return handle && event ? taint() : INVALID_VALUE; }

ENTRY(cuIpcOpenEventHandle, struct event **event) { return taint() ?: cuEventCreate(event, 0); }
