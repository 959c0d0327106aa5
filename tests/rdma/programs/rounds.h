/*
 * The life of a program that tries a stack: PROGRAM PORT [HOST]. It opens a session with its peer, and a second
 * beside it once the file $FINISH.again exists. In each round, every session moves data both ways and checks it.
 */
#pragma once

#include "link.h"

#define WORDS 4096

struct session;

static int channel;
static bool is_client;

static struct session *open_session(void);
static void do_round(struct session *session, uint64_t round);

static inline uint64_t word_of(bool client, uint64_t round, size_t index)
{
	return (round << 32 | index << 1 | client) * 0x2545f4914f6cdd1du;
}

/* Waiting flat out would starve the guest's other programs. */
static inline void rest(void)
{
	usleep(20000);
}

static inline int run_rounds(const char *stack, char **argv)
{
	enum { FINISH = 1, AGAIN = 2 };
	struct session *sessions[2] = { NULL };
	char name[64], again[4096], wishes = 0, theirs;
	uint64_t round = 0;

	setlinebuf(stdout);
	is_client = argv[2];
	sprintf(name, "%s %s", stack, is_client ? "client" : "server");
	sprintf(again, "%s.again", getenv("FINISH"));
	channel = side_channel(argv[2], argv[1]);
	sessions[0] = open_session();
	while (!(wishes & FINISH)) {
		round++;
		do_round(sessions[0], round);
		if (sessions[1])
			do_round(sessions[1], round);
		wishes = report(name, round) * FINISH | !access(again, F_OK) * AGAIN;
		exchange(channel, &wishes, &theirs, 1);
		wishes |= theirs;
		if (wishes & AGAIN && !sessions[1]) {
			do_round(sessions[1] = open_session(), round);
			printf("%s has connected anew\n", name);
		}
		sleep(1);
	}
	printf("%s checked %lu\n", name, round);
	_exit(0);
}
