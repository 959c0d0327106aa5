/*
 * Every export of a block is a copy of its one descriptor, so the keeper can tell who shares it by asking
 * the kernel. What a process must know about a descriptor that it is given is kept in the open file itself,
 * as the owner and the signal of notices that are never sent.
 */
#pragma once

#include <stdbool.h>

#pragma GCC visibility push(hidden)

/* A copy that is out of the job's way and does not count against its limit, or -1. */
int descriptor_keep(int fd);
/* For such a copy. -1 is let pass. */
void descriptor_close(int kept);

/* Marks one that the job is given. */
void descriptor_mark(int fd, bool multicast);
/* Whether a process of this job has exported it. */
bool descriptor_is_marked(int fd);
bool descriptor_is_multicast(int fd);
/* Notes, for the exporter to see, that a process of the job has imported it. */
void descriptor_claim(int fd);
bool descriptor_is_claimed(int fd);

/* Swaps a marked descriptor of the job's for one that CRIU can save, and back. Any other is left alone. */
bool descriptor_park(int fd);
bool descriptor_unpark(int fd, int exported, bool multicast);

#pragma GCC visibility pop
