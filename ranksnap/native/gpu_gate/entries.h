#pragma once

#include "gate.h"

#define MOST_ENTRIES 8192 /* a driver has under 4000 functions, those in its private tables included */
#define THUNK_BYTES 16
#define THREADS_STREAM 2

#pragma GCC visibility push(hidden)

extern struct gate_entry gate_entries[MOST_ENTRIES];
extern const char gate_thunks[MOST_ENTRIES][THUNK_BYTES];

extern const struct observer driver_observers[], capture_observers[], context_observers[], sharing_observers[];
extern const struct observer owning_observers[], cumem_observers[], multicast_observers[], allocation_observers[],
	pointer_observers[], ipc_observers[], ipc_event_observers[], pool_observers[];
extern const struct observer kernel_observers[], graph_observers[], identity_observers[], dmabuf_observers[];

/* The thunk for a function of the driver's, which is the same each time. Any other address is returned as it is. */
void *entry_thunk(const char *name, void *function);
/* What the driver exports under this name, with no thunk in front of it. NULL if it does not. */
void *entry_function(const char *name);
/* For the call that this thread is in: sharing.c's observer, or else the driver's function. */
void *entry_beneath(void);
/* The stream that this thread's call means by a handle, named so that any variant of a function agrees. */
void *entry_stream(void *handle);

#pragma GCC visibility pop
