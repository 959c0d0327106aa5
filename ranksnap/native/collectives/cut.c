#include "cut.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "control.h"

#pragma weak ranksnap_gate_backlog

#define VERSION 2
/* Added to both ranks in the name of a pair's signals. */
#define SIGNALS 100000000
/* No communicator has this name. It tells the keeper that the process takes steps. */
#define UNCOUNTED "0000000000000000"
#define POLL_MICROSECONDS 100
#define LONGEST_GRACE_MILLISECONDS 600000

struct counter {
	uint64_t issued, target;
};

/* The shrinks that have left out the same ranks. */
struct shrinks {
	struct shrinks *next;
	uint64_t exclusions, count;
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

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static struct member *members;
static struct steps steps;
static bool held;
static _Atomic bool listening;
static long long held_since, grace_until;
static unsigned moving_threads;
static int captures;
static __thread bool moving, exempt;

uint64_t cut_hash(uint64_t seed, const void *bytes, uint64_t length)
{
	uint64_t hash = seed ^ 0xcbf29ce484222325; /* FNV-1a */

	for (const unsigned char *byte = bytes; length--; byte++)
		hash = (hash ^ *byte) * 0x100000001b3;
	return hash ?: 1;
}

static struct member *find(void *comm)
{
	struct member *member = members;

	while (member && member->comm != comm)
		member = member->next;
	return comm ? member : NULL;
}

static struct counter *counter_of(struct member *member, enum operation operation, int64_t peer)
{
	if (!member || member->revoked || peer < 0 || peer >= member->size)
		return NULL;
	if (operation == COLLECTIVE)
		return member->counters;
	return &member->counters[1 + (operation - 1) * member->size + peer];
}

/* Then any operation may go, since the ones that are owed may come after others in the program. */
static bool behind(void)
{
	for (struct member *member = members; member; member = member->next)
		for (size_t i = 0; !member->revoked && i < COUNTERS(member->size); i++)
			if (member->counters[i].issued < member->counters[i].target)
				return true;
	return false;
}

static void start_moving(void)
{
	moving_threads += !moving;
	moving = true;
}

static unsigned backlog(const void *const *stream)
{
	return ranksnap_gate_backlog ? ranksnap_gate_backlog(stream) : 0;
}

/*
 * A step waits for the stream's last one to end, so that no rank gets far ahead. When the whole job is stuck, a
 * kernel may be waiting for a later one of its own process, so that goes on for as long as it has streams to fill.
 */
static bool take_step(const void *stream)
{
	if (steps.stuck == STUCK) {
		steps.stuck = WAS_STUCK;
		return true;
	}
	if (!(steps.allowed || (steps.stuck && backlog(NULL))) || backlog(&stream))
		return false;
	steps.allowed -= steps.allowed > 0;
	return true;
}

static void await_turn(const bool *holding, const void *stream)
{
	while (*holding && !moving && !exempt && !captures && !behind() && !take_step(stream)) {
		if (!steps.allowed && !steps.stuck) {
			pthread_cond_wait(&changed, &lock);
			continue;
		}
		pthread_mutex_unlock(&lock); /* the GPU wakes nobody when a kernel ends */
		nap(POLL_MICROSECONDS);
		pthread_mutex_lock(&lock);
	}
	start_moving();
}

static bool counts_any(const struct work *works, size_t count)
{
	for (; count--; works++)
		if (counter_of(find(works->comm), works->operation, works->peer))
			return true;
	return false;
}

static void add(const struct work *works, size_t count, int sign, bool replayed)
{
	for (; count--; works++) {
		struct member *member = find(works->comm);
		struct counter *counter = counter_of(member, works->operation, works->peer);

		if (!counter || (sign < 0 && counter->issued < (uint64_t)works->count))
			continue;
		counter->issued += sign * works->count;
		member->replays_signals |= replayed && works->operation == SIGNAL;
	}
}

void cut_issue(const struct work *works, size_t count, bool replayed, const void *stream)
{
	LOCKED(&lock);
	if (!counts_any(works, count))
		return;
	await_turn(&held, stream);
	add(works, count, 1, replayed);
}

void cut_retract(const struct work *works, size_t count)
{
	LOCKED(&lock);
	add(works, count, -1, false);
}

void cut_step(const void *stream, bool partly_counted)
{
	LOCKED(&lock);
	steps.needed = true;
	await_turn(partly_counted ? &held : &steps.held, stream);
	steps.taken++;
}

void cut_yield(const void *stream)
{
	LOCKED(&lock);
	if (members || steps.needed)
		await_turn(members ? &held : &steps.held, stream);
}

void ranksnap_cut_captures(int change)
{
	LOCKED(&lock);
	captures += change;
	pthread_cond_broadcast(&changed);
}

void cut_move(void)
{
	LOCKED(&lock);
	start_moving();
}

void cut_rest(void)
{
	if (!moving)
		return;
	LOCKED(&lock);
	moving = false;
	moving_threads--;
}

void cut_add(void *comm, uint64_t id, int rank, int size)
{
	struct member *member;

	if (size < 2 || rank < 0 || rank >= size)
		return;
	member = calloc(1, sizeof(*member) + COUNTERS(size) * sizeof(struct counter));
	if (!member)
		return;
	*member = (struct member){ .comm = comm, .id = id, .rank = rank, .size = size };
	snprintf(member->name, sizeof(member->name), "%016" PRIx64, id);
	LOCKED(&lock);
	member->next = members;
	members = member;
}

void cut_revoke(void *comm)
{
	struct member *member;

	LOCKED(&lock);
	if ((member = find(comm)))
		member->revoked = true;
}

void *cut_close(void *comm)
{
	struct member *member;

	LOCKED(&lock);
	if ((member = find(comm)))
		member->comm = NULL;
	return member;
}

void cut_forget(void *closed)
{
	LOCKED(&lock);
	for (struct member **link = &members, *member; (member = *link); link = &member->next)
		if (member == closed) {
			*link = member->next;
			for (struct shrinks *shrinks; (shrinks = member->shrinks); free(shrinks))
				member->shrinks = shrinks->next;
			free(member);
			break;
		}
}

bool cut_knows(void *comm)
{
	LOCKED(&lock);
	return find(comm);
}

static uint64_t child_id(const struct member *parent, uint64_t number, uint64_t exclusions, int color)
{
	return cut_hash(parent->id, (uint64_t[]){ number, exclusions, color }, 3 * sizeof(uint64_t));
}

uint64_t cut_split_id(void *parent, int color)
{
	struct member *member;

	LOCKED(&lock);
	member = find(parent);
	return member ? child_id(member, member->splits++, 0, color) : 0;
}

/* Ranks may list the same exclusions in different orders, so this hashes them as a set. */
static struct shrinks *shrinks_of(struct member *member, const int *excluded, int count)
{
	struct shrinks *shrinks = member->shrinks;
	bool *set = calloc(member->size, sizeof(*set));
	uint64_t exclusions;

	if (!set)
		return NULL;
	for (int i = 0; i < count; i++)
		if (excluded[i] >= 0 && excluded[i] < member->size)
			set[excluded[i]] = true;
	exclusions = cut_hash(0, set, member->size * sizeof(*set));
	free(set);
	while (shrinks && shrinks->exclusions != exclusions)
		shrinks = shrinks->next;
	if (!shrinks && (shrinks = malloc(sizeof(*shrinks)))) {
		*shrinks = (struct shrinks){ .next = member->shrinks, .exclusions = exclusions };
		member->shrinks = shrinks;
	}
	return shrinks;
}

uint64_t cut_shrink_id(void *parent, const int *excluded, int count)
{
	struct shrinks *shrinks;
	struct member *member;

	LOCKED(&lock);
	member = find(parent);
	shrinks = member ? shrinks_of(member, excluded, count) : NULL;
	return shrinks ? child_id(member, shrinks->count++, shrinks->exclusions, 0) : 0;
}

/* Lets the calling thread communicate at the cut. ranksnap.hooks calls it for the hooks' thread. */
void ranksnap_collectives_exempt_thread(void)
{
	exempt = true;
}

static void aim(struct counter *counter, uint64_t target)
{
	if (counter && counter->target < target)
		counter->target = target;
}

/* A line is "COMMUNICATOR TARGET" or "COMMUNICATOR/FROM/TO TARGET". Most concern other processes. */
static bool take_target(char *line)
{
	bool is_pair = strchr(line, '/'), signals;
	uint64_t from = 0, to = 0, target;
	const char *name;

	for (char *slash; (slash = strchr(line, '/'));)
		*slash = ' ';
	name = control_word(&line);
	if (is_pair && !(control_number(&line, &from) && control_number(&line, &to)))
		return false;
	if (!control_number(&line, &target))
		return false;
	signals = from >= SIGNALS;
	from %= SIGNALS;
	to %= SIGNALS;
	for (struct member *member = members; member; member = member->next) {
		if (strcmp(name, member->name))
			continue;
		if (!is_pair)
			aim(member->counters, target);
		if (is_pair && from == (uint64_t)member->rank)
			aim(counter_of(member, signals ? SIGNAL : SEND, to), target);
		if (is_pair && to == (uint64_t)member->rank)
			aim(counter_of(member, signals ? AWAIT_SIGNAL : RECEIVE, from), target);
	}
	return true;
}

static void report_pair(struct control_text *answer, struct member *member, enum operation operation, int peer)
{
	const struct counter *counter = counter_of(member, operation, peer);
	const bool outward = operation == SEND || operation == SIGNAL;
	const int base = operation == SIGNAL || operation == AWAIT_SIGNAL ? SIGNALS : 0;
	uint64_t count = counter->issued;

	/* Nobody has to wait for a signal. But one that a graph replays waits until the last has been taken. */
	if (operation == SIGNAL && !member->replays_signals && count > counter->target)
		count = counter->target;
	if (count || counter->target)
		control_printf(answer, "%s/%d/%d %" PRIu64 " 2\n", member->name, base + (outward ? member->rank : peer),
			       base + (outward ? peer : member->rank), count);
}

static void report(struct control_text *answer)
{
	if (moving_threads || (captures && (members || steps.needed)))
		control_printf(answer, "moving\n");
	if (steps.needed)
		control_printf(answer, UNCOUNTED " 0 0\n");
	for (struct member *member = members; member; member = member->next) {
		if (member->revoked)
			continue;
		control_printf(answer, "%s %" PRIu64 " %d\n", member->name, member->counters->issued, member->size);
		for (int peer = 0; peer < member->size; peer++)
			for (enum operation operation = SEND; operation < OPERATIONS; operation++)
				report_pair(answer, member, operation, peer);
	}
}

static void grant_grace(long long since)
{
	const long long length = deadline_in(0) - since;
	const long long until = deadline_in(length < LONGEST_GRACE_MILLISECONDS ? length : LONGEST_GRACE_MILLISECONDS);

	if (grace_until < until)
		grace_until = until;
}

bool cut_was_held_lately(void)
{
	LOCKED(&lock);
	return held || deadline_in(0) < grace_until;
}

static void let_go(void)
{
	if (held)
		grant_grace(held_since);
	held = false;
	steps = (struct steps){ .needed = steps.needed, .taken = steps.taken };
	for (struct member *member = members; member; member = member->next)
		for (size_t i = 0; i < COUNTERS(member->size); i++)
			member->counters[i].target = 0;
}

/* The body is "ALLOWED STUCK", or empty to leave them as they are. The answer is "BACKLOG TAKEN ALLOWED". */
static void allow_steps(char *body, struct control_text *answer)
{
	uint64_t allowed, stuck;

	steps.held = true;
	if (control_number(&body, &allowed) && control_number(&body, &stuck)) {
		steps.allowed = allowed;
		steps.stuck = stuck ? STUCK : NOT_STUCK;
	}
	/* A thread that has just been let through may not have added to the backlog yet. */
	control_printf(answer, "%u %" PRIu64 " %" PRIu64, backlog(NULL) ?: moving_threads || captures, steps.taken,
		       steps.allowed + (steps.stuck == STUCK));
}

/* "step" holds the launches that are not counted. "count", "hold" with targets, and "release" give the counters. */
static enum control_status handle(const char *verb, char *body, struct control_text *answer)
{
	LOCKED(&lock);
	pthread_cond_broadcast(&changed);
	if (!strcmp(verb, "step")) {
		allow_steps(body, answer);
		return CONTROL_OK;
	}
	if (!strcmp(verb, "hold")) {
		if (!held)
			held_since = deadline_in(0);
		held = true;
		for (char *line; (line = control_line(&body));)
			if (!take_target(line)) {
				control_printf(answer, "a target is malformed");
				return CONTROL_FAILED;
			}
	} else if (!strcmp(verb, "release")) {
		let_go();
	} else if (strcmp(verb, "count")) {
		return CONTROL_UNKNOWN;
	}
	report(answer);
	return CONTROL_OK;
}

/* NCCL does not survive a fork, and no keeper would release the child. */
static void in_child(void)
{
	lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
	changed = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
	members = NULL;
	steps = (struct steps){ 0 };
	held = moving = listening = false;
	moving_threads = captures = 0;
}

__attribute__((constructor)) static void watch_forks(void)
{
	pthread_atfork(NULL, NULL, in_child);
}

bool cut_activate(void)
{
	long long since;

	if (listening || !control_folder())
		return listening;
	since = deadline_in(0);
	if (control_start("collectives", VERSION, handle))
		return false;
	LOCKED(&lock);
	grant_grace(since); /* it may have waited out a whole pause */
	return listening = true;
}
