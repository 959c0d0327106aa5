/* The checkpoint and the restore of a process's memory. What it had exported comes back as a private copy. */
#include "driver.h"

static char *host_copy;
static size_t host_size;

/* The real driver asks for its buffer and fills it like this, which the staging library relies on. */
static void copy_all(bool to_host)
{
	char *at = host_copy;

	EACH(memory, memories) {
		const size_t size = memory->facts.size;
		const int fd = ledger_open(memory->facts.name);
		char *view = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, HEADER);

		close(fd);
		for (char *page = view; page < view + size; page += PAGE, at += PAGE)
			memcpy(to_host ? at : page, to_host ? page : at, PAGE);
		munmap(view, size);
	}
}

static void drop_all(void)
{
	EACH(memory, memories) {
		if (memory->header)
			ledger_drop(memory->header);
		memory->header = NULL;
	}
	memory_publish();
}

int save_memory(void)
{
	host_size = 0;
	EACH(memory, memories) {
		if (memory->unsavable)
			return NOT_SUPPORTED;
		host_size += memory->facts.size;
	}
	if (!host_size)
		return OK;
	host_copy = mmap(NULL, host_size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
	if (host_copy == MAP_FAILED)
		return OUT_OF_MEMORY;
	copy_all(true);
	EACH(mapping, mappings)
		detach(mapping);
	drop_all();
	return OK;
}

static char reachable[MOST_GPUS][UUID_TEXT];
static unsigned reachable_count;

void note_reachable(void)
{
	for (reachable_count = 0; reachable_count < MOST_GPUS && gpu_uuid(reachable_count, reachable[reachable_count]);)
		reachable_count++;
}

/* NVIDIA's rule: a map has a pair for each GPU that the process could open, whatever CUDA_VISIBLE_DEVICES hid. */
static bool is_complete(const struct request *request)
{
	char uuid[UUID_TEXT];
	unsigned found = 0;

	for (const struct gpu_pair *pair = request->pairs; pair < request->pairs + request->pair_count; pair++)
		for (unsigned i = 0; i < reachable_count; i++)
			found += !strcmp(format_uuid(pair->from, uuid), reachable[i]) && gpu_exists(format_uuid(pair->to, uuid));
	return found == reachable_count && found == request->pair_count;
}

static void move_devices(const struct request *request)
{
	char uuid[UUID_TEXT];

	for (int device = 0; device < MAILBOX->device_count; device++)
		for (const struct gpu_pair *pair = request->pairs; pair < request->pairs + request->pair_count; pair++)
			if (!strcmp(format_uuid(pair->from, uuid), MAILBOX->devices[device].uuid)) {
				format_uuid(pair->to, MAILBOX->devices[device].uuid);
				break;
			}
}

static int create_again(struct memory *memory)
{
	const int device = memory->location.id;

	if (memory->location.type == AT_DEVICE && !gpu_exists(strcpy(memory->facts.gpu, MAILBOX->devices[device].uuid)))
		return INVALID_VALUE;
	int result = (memory->facts.kind == OF_CONTEXT ? check_exclusive(device) : OK) ?:
		     ledger_create(&memory->facts, &memory->header);
	if (!result)
		memory->facts = *memory->header;
	return result;
}

int restore_memory(const struct request *request)
{
	const struct mailbox before = *MAILBOX;

	if (request->pair_count && !is_complete(request))
		return INVALID_VALUE;
	move_devices(request);
	EACH(memory, memories) {
		int result = create_again(memory);
		if (result) {
			memcpy(MAILBOX->devices, before.devices, sizeof before.devices);
			drop_all();
			return result;
		}
	}
	copy_all(false);
	EACH(mapping, mappings)
		attach(mapping);
	if (host_size)
		munmap(host_copy, host_size);
	memory_publish();
	if (request->pair_count)
		note_reachable();
	restored = true;
	return OK;
}
