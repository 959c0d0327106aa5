#include "owning.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <unistd.h>

/* What cuDriverGetVersion answers for drivers 570 and 610. */
#define OLDEST_CUDA 12080
#define OLDEST_CUDA_FOR_MULTICAST 13030

#define MOST_MISSES 16
#define ROOM_MILLISECONDS 30000

enum { HAS_VIRTUAL_MEMORY = 102, HAS_DESCRIPTORS = 103, HAS_MULTICAST = 132 };

static atomic_bool decided, owns, hid_multicast;
static atomic_int version;
static const char *_Atomic misses[MOST_MISSES];

#define IN_CONTROL(name) in_control((char[PATH_MAX]){ 0 }, name)

static const char *in_control(char *path, const char *name)
{
	snprintf(path, PATH_MAX, "%s/gate.%s", control_folder(), name);
	return path;
}

/* True for the one process that makes it. */
static bool leave_mark(const char *path)
{
	const int fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0644);

	return fd >= 0 && !close(fd);
}

bool owning(void)
{
	int found = 0;

	if (decided)
		return owns;
	if (!access(IN_CONTROL("owns"), F_OK)) {
		CU(cuDriverGetVersion, &found);
		version = found;
		if (!(owns = found >= OLDEST_CUDA))
			owning_missed("the driver is older than 570");
	}
	decided = true;
	return owns;
}

bool owning_decided(void)
{
	return owns;
}

static bool has(int attribute, int device)
{
	int value = 0;

	return !CU(cuDeviceGetAttribute, &value, attribute, device) && value;
}

bool owning_on(int device)
{
	if (!owning())
		return false;
	if (device < MOST_DEVICES && has(HAS_VIRTUAL_MEMORY, device) && has(HAS_DESCRIPTORS, device))
		return true;
	owning_missed("its GPU cannot export memory");
	return false;
}

bool owning_multicast(void)
{
	return owning() && version >= OLDEST_CUDA_FOR_MULTICAST;
}

void owning_missed(const char *what)
{
	for (unsigned i = 0; i < MOST_MISSES; i++) {
		const char *there = NULL;

		if (atomic_compare_exchange_strong(&misses[i], &there, what) || there == what)
			return;
	}
}

static void outwait(const char *mark)
{
	const int64_t deadline = deadline_in(ROOM_MILLISECONDS);

	while (!access(mark, F_OK) && deadline_in(0) < deadline)
		nap(10000);
}

bool owning_make_room(void)
{
	const char *crowded = IN_CONTROL("crowded");

	if (access(crowded, F_OK))
		return false;
	leave_mark(IN_CONTROL("cramped"));
	outwait(crowded);
	return true;
}

void owning_outwait_stash(void)
{
	if (owning())
		outwait(IN_CONTROL("stashed"));
}

void owning_report(struct control_text *answer)
{
	for (unsigned i = 0; i < MOST_MISSES && misses[i]; i++)
		control_printf(answer, "missed %s\n", misses[i]);
	if (hid_multicast)
		control_printf(answer, "hid multicast\n");
}

static int initialise(unsigned flags)
{
	const int status = DRIVER(initialise)(flags);

	if (!status)
		owning();
	return status;
}

static int get_attribute(int *value, int attribute, int device)
{
	const int status = DRIVER(get_attribute)(value, attribute, device);

	if (status || attribute != HAS_MULTICAST || !*value || !owning() || owning_multicast())
		return status;
	*value = 0;
	hid_multicast = true;
	if (leave_mark(IN_CONTROL("told")))
		fputs("ranksnap: multicast (NVLS) is hidden from this job, because a driver before 610 cannot "
		      "restore it. NCCL uses P2P instead. See docs/gpu.md.\n", stderr);
	return 0;
}

/* The driver chooses the pitch by rules of its own. */
static int allocate_pitched(uintptr_t *address, size_t *pitch, size_t width, size_t height, unsigned element)
{
	const int status = DRIVER(allocate_pitched)(address, pitch, width, height, element);

	if (!status && owning())
		owning_missed("it comes from cuMemAllocPitch");
	return status;
}

const struct observer owning_observers[] = {
	{ "cuInit", initialise },
	{ "cuDeviceGetAttribute", get_attribute },
	{ "cuMemAllocPitch", allocate_pitched },
	{ 0 },
};
