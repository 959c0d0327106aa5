/* What the threads that count (cut.c) share with the one that answers the keeper (cut_control.c). */
#pragma once

#include <pthread.h>

#include "launches.h"

struct counter {
	uint64_t issued, target;
};

struct member {
	struct member *next;
	void *comm;
	uint64_t id, splits;
	struct shrinks *shrinks;
	char name[17];
	int rank, size;
	bool revoked, replays_signals;
	/* The collectives, and then for each other operation one for each rank. */
	struct counter counters[];
};

#define COUNTERS(size) (1 + (OPERATIONS - 1) * (size_t)(size))

/* ranksnap/node/ranks/stepping.py says how ranks come to rest whose operations cannot be counted. */
struct steps {
	bool needed, held;
	enum { NOT_STUCK, STUCK, WAS_STUCK } stuck;
	uint64_t allowed, taken;
};

/* The lock guards all that follows it. */
extern pthread_mutex_t lock;
extern pthread_cond_t changed;
extern struct member *members;
extern struct steps steps;
extern bool held;
extern unsigned moving_threads;
extern int captures;

struct counter *counter_of(struct member *member, enum operation operation, int64_t peer);
unsigned backlog(const void *const *stream);
