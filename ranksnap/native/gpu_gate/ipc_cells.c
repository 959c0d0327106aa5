#include "ipc_cells.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <poll.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "control.h"

#define CELLS (1 << 18)
#define LOOK_FOR_OWNER_EVERY ((struct timespec){ .tv_nsec = 100000000 })

struct cell {
	_Atomic uint32_t generation; /* odd while it is taken */
	_Atomic pid_t owner;
	_Atomic uint64_t value;
};

static struct cells {
	_Atomic uint64_t identity, next;
	struct cell all[CELLS];
} *_Atomic cells;

#define NAME(index, generation) ((uint64_t)(index) << 32 | (generation))
#define CELL(name) (&cells->all[((name) >> 32) % CELLS])
#define GENERATION(name) ((uint32_t)(name))

static struct cells *map_table(void)
{
	char path[PATH_MAX];
	void *mapped = MAP_FAILED;
	int fd;

	snprintf(path, sizeof(path), "%s/ipc-events", control_folder());
	/* In a sticky folder, O_CREAT may be refused for a file that another user has made. */
	if ((fd = open(path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666)) >= 0)
		fchmod(fd, 0666);
	else if ((fd = open(path, O_RDWR | O_NOFOLLOW | O_CLOEXEC)) < 0)
		return NULL;
	if (!ftruncate(fd, sizeof(*cells)))
		mapped = mmap(NULL, sizeof(*cells), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	close(fd);
	return mapped == MAP_FAILED ? NULL : mapped;
}

uint64_t cells_open(void)
{
	struct cells *mapped, *none = NULL;
	uint64_t random, unset = 0;

	if (!cells && (mapped = map_table()) && !atomic_compare_exchange_strong(&cells, &none, mapped))
		munmap(mapped, sizeof(*mapped));
	if (cells && !cells->identity && getrandom(&random, sizeof(random), 0) == sizeof(random))
		atomic_compare_exchange_strong(&cells->identity, &unset, random | 1);
	return cells ? cells->identity : 0;
}

/* A signal cannot tell: the waiter may be the parent, which has not reaped it yet. */
static bool has_ended(pid_t pid)
{
	struct pollfd process = { .events = POLLIN };
	bool ended;

	if (!pid)
		return false;
	if ((process.fd = syscall(SYS_pidfd_open, pid, 0)) < 0)
		return kill(pid, 0) && errno == ESRCH;
	ended = poll(&process, 1, 0) > 0;
	close(process.fd);
	return ended;
}

/* In rotation, so that the value of a cell that was given up lasts as long as it can. */
static uint64_t take_next(void)
{
	for (unsigned tried = 0; tried < CELLS; tried++) {
		const unsigned index = cells->next++ % CELLS;
		struct cell *cell = &cells->all[index];
		uint32_t generation = cell->generation;

		if (generation % 2 == 0 && atomic_compare_exchange_strong(&cell->generation, &generation, generation + 1)) {
			cell->value = 0;
			cell->owner = getpid();
			return NAME(index, generation + 1);
		}
	}
	return 0;
}

uint64_t cell_take(void)
{
	uint64_t name = take_next();

	if (name)
		return name;
	for (unsigned index = 0; index < CELLS; index++)
		if ((name = NAME(index, cells->all[index].generation)) % 2 && !cell_is_taken(name))
			cell_give_up(name);
	return take_next();
}

void cell_give_up(uint64_t name)
{
	struct cell *cell = CELL(name);
	uint32_t generation = GENERATION(name);

	if (cell->generation != generation)
		return;
	cell->owner = 0;
	atomic_compare_exchange_strong(&cell->generation, &generation, generation + 1);
	syscall(SYS_futex, &cell->generation, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

bool cell_is_taken(uint64_t name)
{
	return name && CELL(name)->generation == GENERATION(name) && !has_ended(CELL(name)->owner);
}

void cell_await(uint64_t name)
{
	while (cell_is_taken(name))
		syscall(SYS_futex, &CELL(name)->generation, FUTEX_WAIT, GENERATION(name), &LOOK_FOR_OWNER_EVERY, NULL, 0);
}

uint64_t cell_value(uint64_t name)
{
	const uint64_t value = CELL(name)->value;

	return CELL(name)->generation - GENERATION(name) <= 1 ? value : 0;
}

void cell_set_value(uint64_t name, uint64_t value)
{
	if (CELL(name)->generation - GENERATION(name) <= 1)
		CELL(name)->value = value;
}
