/*
 * Two ranks, built static. In each round a rank listens anew at its first address, on a port that the kernel
 * chooses, and says where in a file. Then its peer connects, and the two check what each other saw.
 */
#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MUST(condition) ((condition) ? (void)0 : (perror(#condition), exit(1)))

static void await(const char *name)
{
	while (access(name, F_OK))
		usleep(10000);
}

int main(int count, char **arguments)
{
	MUST(count == 4);
	int rank = atoi(arguments[1]), rounds = atoi(arguments[3]);
	char name[32], draft[32];

	for (int round = 0; round < rounds; round++) {
		struct sockaddr_in own = { .sin_family = AF_INET }, peer, seen, told;
		socklen_t size = sizeof(own);

		sprintf(name, "round%d", round);
		await(name);
		int listener = socket(AF_INET, SOCK_STREAM, 0), outgoing = socket(AF_INET, SOCK_STREAM, 0);

		MUST(inet_pton(AF_INET, arguments[2], &own.sin_addr) == 1);
		MUST(!bind(listener, (void *)&own, size) && !listen(listener, 1));
		MUST(!getsockname(listener, (void *)&own, &size) && own.sin_addr.s_addr == inet_addr(arguments[2]));
		sprintf(draft, "draft%d", rank);
		sprintf(name, "rank%d.%d", rank, round);
		FILE *file = fopen(draft, "w");

		MUST(file && fwrite(&own, size, 1, file) && !fclose(file) && !rename(draft, name));
		sprintf(name, "rank%d.%d", !rank, round);
		await(name);
		MUST((file = fopen(name, "r")) && fread(&peer, size, 1, file) && !fclose(file));
		MUST(!connect(outgoing, (void *)&peer, size) && !getsockname(outgoing, (void *)&told, &size));
		MUST(write(outgoing, &told, size) == size);
		int incoming = accept(listener, (void *)&seen, &size);

		MUST(incoming >= 0 && read(incoming, &told, size) == size && !memcmp(&told, &seen, size));
		MUST(seen.sin_addr.s_addr == peer.sin_addr.s_addr);
		MUST(!close(incoming) && !close(outgoing) && !close(listener));
		printf("rank %d finished round %d\n", rank, round);
		fflush(stdout);
	}
	return 0;
}
