/* For each byte that it reads, it prints whether an overdue collective times out. With AS_TORCH it is the library. */
#include <stdbool.h>
#include <stdio.h>
#include <unistd.h>

struct optional { long milliseconds; bool given; };

bool check_timeout(void *work, struct optional timeout) __asm__(
	"_ZN4c10d16ProcessGroupNCCL8WorkNCCL12checkTimeoutESt8optionalINSt6chrono8durationIlSt5ratioILl1ELl1000EEEEE");
bool watch(void);

#ifdef AS_TORCH
bool check_timeout(void *work, struct optional timeout) { return work && timeout.given && timeout.milliseconds == 7; }

bool watch(void) { return check_timeout("work", (struct optional){ 7, true }); }
#else
int main(void)
{
	dprintf(STDOUT_FILENO, "ready\n");
	while (getchar() != EOF)
		dprintf(STDOUT_FILENO, "%d\n", watch());
}
#endif
