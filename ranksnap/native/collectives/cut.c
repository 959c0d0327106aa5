#include "cut.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "control.h"
#include "cut_state.h"

#pragma weak ranksnap_gate_backlog

#define POLL_MICROSECONDS 100

/* The shrinks that have left out the same ranks. */
struct shrinks {
	struct shrinks *next;
	uint64_t exclusions, count;
};

pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
struct member *members;
struct steps steps;
bool held;
unsigned moving_threads;
int captures;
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

struct counter *counter_of(struct member *member, enum operation operation, int64_t peer)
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

unsigned backlog(const void *const *stream)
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

/* NCCL does not survive a fork, and no keeper would release the child. */
static void in_child(void)
{
	lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
	changed = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
	members = NULL;
	steps = (struct steps){ 0 };
	held = moving = false;
	moving_threads = captures = 0;
}

__attribute__((constructor)) static void watch_forks(void)
{
	pthread_atfork(NULL, NULL, in_child);
}
