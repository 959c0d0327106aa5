/* Answers the keeper: takes its targets, reports the counters, and holds and releases the process. */
#include <inttypes.h>
#include <string.h>

#include "control.h"
#include "cut.h"
#include "cut_state.h"

#define VERSION 2
/* Added to both ranks in the name of a pair's signals. */
#define SIGNALS 100000000
/* No communicator has this name. It tells the keeper that the process takes steps. */
#define UNCOUNTED "0000000000000000"
#define LONGEST_GRACE_MILLISECONDS 600000

static _Atomic bool listening;
static long long held_since, grace_until;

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

static void in_child(void)
{
	listening = false;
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
