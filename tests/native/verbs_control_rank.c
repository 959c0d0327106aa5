/* Starts the control channel in a process and in its forked child. Each prints its pid once it is let in. */
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "control.h"

static enum control_status handle(const char *verb, char *body, struct control_text *answer)
{
	control_printf(answer, "%s", body);
	if (!strcmp(verb, "hang"))
		pause();
	return !strcmp(verb, "echo") ? CONTROL_OK : !strcmp(verb, "busy") ? CONTROL_BUSY : CONTROL_UNKNOWN;
}

int main(void)
{
	for (int generation = 0; generation < 2; generation++) {
		if (control_start("test", 4, handle))
			return 1;
		dprintf(STDOUT_FILENO, "%d\n", getpid());
		if (generation || fork())
			break;
	}
	return getchar() != EOF;
}
