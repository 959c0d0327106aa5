/*
 * The socket memory.PID in the control folder, on which descriptors travel. It has a thread of its own, since a
 * call into the driver can block, and the gate's thread must be free to answer.
 *
 * A connection carries one request, and an answer of any number of messages:
 *
 *   request:  "VERB\n" and a line for each item, with the descriptors of those that bring one
 *   answer:   "more\n" and a line for each item, with one descriptor each; at last "ok", or "failed WHY"
 */
#pragma once

#include "control.h"

#pragma GCC visibility push(hidden)

#define MOST_ITEMS 128

struct parcel {
	struct control_text text;
	int fds[MOST_ITEMS];
	unsigned count;
};

struct answer {
	int connection;
	struct parcel parcel;
	struct control_text why;
};

/* With `books`. It is cheap to call again. */
void courier_start(void);

/* Ends the item whose line has been written to `answer->parcel.text`. `fd` must stay open until a flush. */
bool courier_add(struct answer *answer, int fd);
bool courier_flush(struct answer *answer);

/* The descriptor of another process's block, or -1. */
int courier_borrow(int pid, uint64_t block);

#pragma GCC visibility pop
