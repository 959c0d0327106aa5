/*
 * GPU memory that ranksnap owns. It is made with the driver's virtual memory calls, so that an address can
 * be parted from the memory behind it. For a checkpoint the process hands a descriptor of each piece to the
 * keeper and lets go of it. The driver then has next to nothing to save, and nothing that is shared.
 *
 *   owning.c       decides whether memory is owned, and says what was not
 *   blocks.c       the books: each piece of memory, and where it is mapped
 *   descriptors.c  keeps and marks the descriptors of blocks
 *   cumem.c        the job's own cuMem calls, on handles that outlast the driver's
 *   multicast.c    the same for multicast objects
 *   allocations.c  cuMemAlloc and peer access, imitated on blocks
 *   pointers.c     answers questions about an address as the driver would have
 *   ipc.c          legacy CUDA IPC, which the driver refuses for such memory
 *   ipc_events.c   interprocess events, which the driver cannot save
 *   pools.c        stream-ordered pools, imitated on blocks
 *   parting.c      lets go of all memory, and takes it back
 *   renewal.c      swaps memory that was taken back for memory that is the process's own
 *   parking.c      holds threads that touch host memory while it is away
 *   courier.c      the socket on which the keeper asks for all that
 *
 * Whatever is not owned goes to the driver as it was asked for, by way of sharing.c.
 */
#pragma once

#include "calls.h"

#pragma GCC visibility push(hidden)

#define GRANULE ((size_t)2 << 20)
#define MOST_DEVICES 64

/* For a thread inside the gate. The answer is the same for the life of the process. */
bool owning(void);
/* Whether cuMemCreate can make memory on this device that a descriptor can carry. */
bool owning_on(int device);
/* Whether the driver can make a multicast object again in a process that it has restored. */
bool owning_multicast(void);
/* Notes that some memory was left to the driver. `what` is a constant, and is shown to the user. */
void owning_missed(const char *what);

/*
 * For a call that has run out of GPU memory. If holders are taking up some, it asks them to go, waits for
 * that, and returns true: the call should be made again.
 */
bool owning_make_room(void);
/* Just after a pause, holders may have much of the free memory. A job would size its caches by what is left. */
void owning_outwait_stash(void);

/* As `owning`, for any thread. False before the process has initialised CUDA. */
bool owning_decided(void);
/* Writes a line `missed WHAT` for each miss, and `hid multicast` if it did. */
void owning_report(struct control_text *answer);

#pragma GCC visibility pop
