/*
 * verbs_fuzz SEED ROUNDS: feeds mutated id tables and requests to the library's parsers, which are
 * compiled into it under the sanitizers. Prints how many of the inputs were accepted.
 */
#include <stdio.h>
#include <stdlib.h>

#include "ids.h"
#include "requests.h"

#define GID "fe800000000000000000000000000001"

static const char *const samples[] = {
	"adapter 7\naddress " GID " " GID "\naddress 3 9\nqp 17 40\nkey 300 4294967295\nrendezvous 17 5000\nadapter 8\n",
	"device 7 null0 null0 99 98\nport 1 3\nindex 1 0 " GID " 1\nindex 1 1 " GID " none\npkey 1 2 32769 0\n",
	"within 0\nexpect null0 17 18 5\nawait-keys\n",
	"reload\n",
};
static const char *const verbs[] = { "survey",	 "drain",   "seal",    "deregister", "register",
				     "pending", "rebuild", "connect", "release",    "other" };
static const char *const pieces[] = { " ", "\n", "-1", "256", "18446744073709551615", "99999999999999999999999", GID };

#define ANY(array) array[rand() % (sizeof(array) / sizeof(*array))]

/* In a block of just its size, so that a read past its end is caught. */
static char *mutated(const char *sample)
{
	char text[2048];

	strcpy(text, sample);
	for (int changes = rand() % 5; changes--;) {
		char *at = text + rand() % (strlen(text) + 1);
		const char *piece = rand() % 8 ? ANY(pieces) : ANY(samples);

		if (rand() % 2) {
			memmove(at + strlen(piece), at, strlen(at) + 1);
			memcpy(at, piece, strlen(piece));
		} else if (*at && rand() % 2) {
			*at = rand();
		} else {
			const size_t cut = rand() % (strlen(at) + 1);

			memmove(at, at + cut, strlen(at + cut) + 1);
		}
	}
	return strdup(text);
}

int main(int argc, char **argv)
{
	unsigned accepted = 0;

	srand(atoi(argv[argc - 2]));
	for (int rounds = atoi(argv[argc - 1]); rounds--;) {
		char *table = mutated(samples[0]), *devices_text = mutated(samples[1]), *body = mutated(samples[2 + rounds % 2]);
		struct control_text answer = { 0 };
		const struct address *address;

		accepted += ids_parse(table) + aliases_parse(devices_text);
		address = ids_by_lid(3, false);
		if (address)
			map_translate(&address->adapter->qps, 17);
		if (aliases())
			slot_at(&aliases()->gids, 1, 1, false);
		accepted += handle_request(ANY(verbs), body, &answer) == CONTROL_OK;
		free(answer.data);
		free(table);
		free(devices_text);
		free(body);
	}
	printf("%u\n", accepted);
	return 0;
}
