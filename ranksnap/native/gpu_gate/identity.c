#include "identity.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "calls.h"

#define UNSEEN -1

char *__realpath_chk(const char *path, char *resolved, size_t room);

/* How many moves the job had made when this process first asked about a GPU. */
static _Atomic int earlier_moves = UNSEEN;

static bool take_identity(char **line, struct identity *identity)
{
	const char *uuid = control_word(line);

	return uuid && snprintf(identity->uuid, UUID_TEXT, "%s", uuid) < UUID_TEXT && control_number(line, &identity->bus);
}

static void take_move(char *line, struct gpus *gpus)
{
	struct identity (*pair)[2] = gpus->ids;

	while (pair < gpus->ids + MOST_GPUS && take_identity(&line, &(*pair)[KNOWN]) && take_identity(&line, &(*pair)[ACTUAL]))
		pair++;
	gpus->count = pair - gpus->ids;
}

static void add_move(char *line, struct gpus *gpus)
{
	struct gpus move;

	take_move(line, &move);
	for (unsigned i = 0; i < gpus->count; i++)
		gpus->ids[i][ACTUAL] = *(identity_by_uuid(&move, KNOWN, gpus->ids[i][ACTUAL].uuid) ?: &gpus->ids[i][ACTUAL]);
}

char *identity_file(const char *name)
{
	const int error = errno;
	struct control_text text = { 0 };
	char path[PATH_MAX];
	int fd;

	snprintf(path, sizeof(path), "%s/gate.%s", control_folder(), name);
	if ((fd = open(path, O_RDONLY | O_CLOEXEC)) >= 0) {
		if (!control_read(fd, &text)) {
			free(text.data);
			text.data = NULL;
		}
		close(fd);
	}
	errno = error;
	return text.data;
}

/* Afresh each time: such calls are rare, and nothing tells a process that it has been restored. */
void identity_read(struct gpus *gpus)
{
	const int error = errno;
	char *const text = identity_file("moves"), *cursor = text;
	int moves = 0;

	gpus->count = 0;
	for (char *line; (line = control_line(&cursor)); moves++)
		if (earlier_moves != UNSEEN && moves >= earlier_moves)
			(moves == earlier_moves ? take_move : add_move)(line, gpus);
	atomic_compare_exchange_strong(&earlier_moves, &(int){ UNSEEN }, moves);
	free(text);
	errno = error;
}

const struct identity *identity_by_uuid(const struct gpus *gpus, enum side side, const char *uuid)
{
	for (unsigned i = 0; i < gpus->count; i++)
		if (!strcasecmp(gpus->ids[i][side].uuid, uuid))
			return &gpus->ids[i][!side];
	return NULL;
}

const struct identity *identity_by_bus(const struct gpus *gpus, enum side side, uint64_t bus)
{
	for (unsigned i = 0; i < gpus->count; i++)
		if (gpus->ids[i][side].bus == bus)
			return &gpus->ids[i][!side];
	return NULL;
}

static uint64_t take_hexadecimal(const char **text)
{
	uint64_t value = 0;

	for (; isxdigit((unsigned char)**text); ++*text)
		value = 16 * value + (**text <= '9' ? **text - '0' : (**text | 0x20) - 'a' + 10);
	return value;
}

bool identity_parse_bus(const char *text, uint64_t *bus)
{
	uint64_t above = 0, last = take_hexadecimal(&text);
	int colons = 0;

	for (; *text == ':'; colons++) {
		above = above << 8 | last;
		text++;
		last = take_hexadecimal(&text);
	}
	*bus = above << 8 | last << 3;
	if (*text == '.') {
		text++;
		*bus |= take_hexadecimal(&text);
	}
	return !*text && (colons == 1 || colons == 2);
}

bool identity_uuid(int device, char uuid[UUID_TEXT])
{
	unsigned char bytes[16];

	if (CU(cuDeviceGetUuid_v2, bytes, device))
		return false;
	strcpy(uuid, "GPU");
	for (int i = 0; i < 16; i++)
		sprintf(strchr(uuid, 0), "%s%02x", i == 0 || i == 4 || i == 6 || i == 8 || i == 10 ? "-" : "", bytes[i]);
	return true;
}

/* By its UUID, which the driver does keep up to date. */
static const struct identity *known_as(const struct gpus *gpus, int device)
{
	char uuid[UUID_TEXT];

	return gpus->count && identity_uuid(device, uuid) ? identity_by_uuid(gpus, ACTUAL, uuid) : NULL;
}

static int get_bus_id(char *text, int room, int device)
{
	const int status = DRIVER(get_bus_id)(text, room, device);
	const struct identity *known;
	struct gpus gpus;

	identity_read(&gpus);
	if (!status && (known = known_as(&gpus, device)))
		snprintf(text, room, "%04X:%02X:%02X.%X", BUS_PARTS(known->bus));
	return status;
}

static int get_by_bus_id(int *device, const char *text)
{
	typeof(&get_by_bus_id) driver = DRIVER(get_by_bus_id);
	const struct identity *known;
	struct gpus gpus;
	uint64_t bus;
	int count;

	identity_read(&gpus);
	if (gpus.count && device && text && identity_parse_bus(text, &bus) && !CU(cuDeviceGetCount, &count))
		while (count--)
			if ((known = known_as(&gpus, count)) && known->bus == bus)
				return *device = count, 0;
	return driver(device, text);
}

/* The CUDA runtime asks for this as it starts up, and keeps all the ids from then on. */
static int get_uuid(void *uuid, int device)
{
	if (earlier_moves == UNSEEN)
		identity_read(&(struct gpus){ 0 });
	return DRIVER(get_uuid)(uuid, device);
}

const struct observer identity_observers[] = {
	{ "cuDeviceGetPCIBusId", get_bus_id },
	{ "cuDeviceGetByPCIBusId", get_by_bus_id },
	{ "cuDeviceGetUuid", get_uuid },
	{ 0 },
};

static bool is_in(const char *path, const char *folder)
{
	return !strncmp(path, folder, strlen(folder));
}

/* Apart, so that other paths need no room on the stack. */
static __attribute__((noinline)) char *resolve_device(const char *path, char *resolved)
{
	const struct identity *actual;
	struct gpus gpus;
	char moved[64];
	uint64_t bus;

	identity_read(&gpus);
	if (identity_parse_bus(strrchr(path, '/') + 1, &bus) && (actual = identity_by_bus(&gpus, KNOWN, bus))) {
		snprintf(moved, sizeof(moved), "/sys/bus/pci/devices/%04x:%02x:%02x.%x", BUS_PARTS(actual->bus));
		path = moved;
	}
	return __realpath_chk(path, resolved, PATH_MAX);
}

/* NCCL finds a GPU's place among the PCI switches, and so its nearest NIC, by resolving its bus id in sysfs. */
char *realpath(const char *path, char *resolved)
{
	if (earlier_moves != UNSEEN && path && (is_in(path, "/sys/class/pci_bus/") || is_in(path, "/sys/bus/pci/devices/")))
		return resolve_device(path, resolved);
	return __realpath_chk(path, resolved, PATH_MAX);
}
