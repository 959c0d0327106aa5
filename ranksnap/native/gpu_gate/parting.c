/*
 * ranksnap/node/gpu/courier.py is the keeper's end. An item's NAME is a block's handle, or the number of an
 * exported descriptor that the job itself has open. Every request may be repeated.
 *
 *   list      gives every item, as NAME KIND SIZE PLACE FLAGS WANTED ADDED, with its descriptor
 *   lend      NAME: gives that block's descriptor, to a process that opens an IPC handle
 *
 * The rest need a closed gate and an idle GPU, and keep the gate closed until `map` has succeeded.
 *
 *   release   lets go of every block. The addresses stay reserved
 *   park      NAME: puts a placeholder where the job has that descriptor
 *   adopt     NAME MULTICAST, with a descriptor: takes it back
 *   renew     NAME HOST_BYTES: see renewal.h. Gives the block's descriptor
 *   found     NAME DEVICES SIZE: makes a new multicast object. Gives its descriptor
 *   join      adds this process's devices to its multicast objects
 *   map       binds and maps all, as it was
 */
#include "parting.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "contexts.h"
#include "descriptors.h"
#include "multicast.h"
#include "parking.h"
#include "renewal.h"

struct item {
	uint64_t name, numbers[2];
	struct block *block; /* NULL for a descriptor of the job's */
	int given;
};

static bool all_unmapped;

static bool went_well(int status, const char *action, struct answer *answer)
{
	if (status == OPERATING_SYSTEM)
		control_printf(&answer->why, "cannot %s: it may have too many open files (see ulimit -Hn)", action);
	else if (status)
		control_printf(&answer->why, "cannot %s: CUDA error %d", action, status);
	return !status;
}

/* What a holder would not give it at a restore, or an import would not have. */
static bool is_special(const struct block *block)
{
	return block->bound || block->properties.compression || block->properties.usage ||
	       block->properties.handle_types & ~BY_DESCRIPTOR;
}

static void describe(const struct block *block, struct control_text *line)
{
	const struct multicast *multicast = block->multicast;
	const struct location where = block->properties.location;
	const bool unclaimed = block->exported && !block->claimed && !descriptor_is_claimed(block->descriptor);
	unsigned char uuid[16] = { 0 };

	control_printf(line, "%" PRIuPTR " %s %zu ", block->span.first,
		       multicast ? "multicast" : where.type == ON_DEVICE ? "device" : "host", block->size);
	if (multicast || where.type != ON_DEVICE || CU(cuDeviceGetUuid_v2, uuid, where.id))
		control_printf(line, "%d", where.id);
	else
		for (size_t i = 0; i < sizeof(uuid); i++)
			control_printf(line, "%02x", uuid[i]);
	control_printf(line, " -%s%s%s%s%s%s%s %u %d\n", block->created ? ",created" : "",
		       block->created && !block->exported ? ",private" : "",
		       block->borrowed ? ",borrowed" : "", is_special(block) ? ",special" : "",
		       unclaimed ? ",unclaimed" : "", block->escaped ? ",escaped" : "",
		       multicast && multicast->bindings ? ",bound" : "", multicast ? multicast->wanted : 0,
		       multicast ? __builtin_popcountll(multicast->devices) : 0);
}

static bool give(struct block *block, struct answer *answer)
{
	if (!went_well(block_export(block), "export GPU memory", answer))
		return false;
	describe(block, &answer->parcel.text);
	return courier_add(answer, block->descriptor);
}

static struct answer *listing;
static struct table kept;

/* It is sent at once, and left out if the job has closed it by then. */
static bool give_if_the_jobs(int fd)
{
	if (!descriptor_is_marked(fd) || table_find(&kept, fd, 1))
		return false;
	control_printf(&listing->parcel.text, "%d open 0 0 - 0 0\n", fd);
	return courier_add(listing, fd) && courier_flush(listing);
}

/* The job may be running, and its calls get their turn between two exports. */
static void export_ahead(void)
{
	for (uintptr_t from = 1; from; nap(0)) {
		LOCKED(&books);
		struct block *block = table_find(&blocks, from, -from);

		while (block && (block->descriptor >= 0 || !block->present))
			block = table_find(&blocks, END(block), -END(block));
		from = block && !block_export(block) ? END(block) : 0;
	}
}

static bool list(struct answer *answer)
{
	struct span *numbers = enough(calloc(blocks.count + 1, sizeof(*numbers))), *next = numbers;
	bool well = true;

	kept.count = 0;
	FOR_EACH(struct block, block, &blocks)
		if (well && block->present && (well = give(block, answer))) {
			*next = (struct span){ block->descriptor, 1 };
			table_add(&kept, next++);
		}
	listing = answer;
	if ((well = well && courier_flush(answer)))
		for_each_descriptor(give_if_the_jobs);
	free(numbers);
	return well;
}

static bool lend(const struct item *item, struct answer *answer)
{
	if (!item->block || item->block->descriptor < 0)
		return false;
	control_printf(&answer->parcel.text, "%" PRIu64 "\n", item->name);
	return courier_add(answer, item->block->descriptor);
}

static bool let_go_of(bool multicast, struct answer *answer)
{
	FOR_EACH(struct mapping, mapping, &mappings)
		if (mapping->present && !!mapping->block->multicast == multicast) {
			if (!multicast && mapping->block->properties.location.type != ON_DEVICE)
				parking_begin();
			if (!went_well(CU(cuMemUnmap, mapping->span.first, mapping->span.size), "unmap memory", answer))
				return false;
			mapping->present = false;
		}
	FOR_EACH(struct block, block, &blocks)
		if (!!block->multicast == multicast) {
			if (multicast && !went_well(multicast_unbind(block), "unbind multicast memory", answer))
				return false;
			if (!went_well(block_drop_real(block), "release memory", answer))
				return false;
			if (multicast)
				block->multicast->joined = 0;
		}
	return true;
}

/* The gate has seen the GPU idle. The driver's own word for it is cheap, and a kernel that ran on would fault. */
static bool release(struct answer *answer)
{
	if (!went_well(contexts_synchronise(), "wait for the GPU", answer))
		return false;
	return all_unmapped = let_go_of(true, answer) && let_go_of(false, answer);
}

static bool park(const struct item *item, struct answer *answer)
{
	return went_well(descriptor_park(item->name) ? 0 : OPERATING_SYSTEM, "park a descriptor", answer);
}

static bool adopt(const struct item *item, struct answer *answer)
{
	struct block *block = item->block;
	int status;

	if (!block)
		return went_well(descriptor_unpark(item->name, item->given, item->numbers[0]) ? 0 : OPERATING_SYSTEM,
				 "put a descriptor back", answer);
	if (block->present || block->on_host)
		return true;
	if (block->descriptor < 0 && (block->descriptor = descriptor_keep(item->given)) < 0)
		return went_well(OPERATING_SYSTEM, "keep a descriptor", answer);
	status = CU(cuMemImportFromShareableHandle, &block->real, item->given, BY_DESCRIPTOR);
	if (status) {
		descriptor_close(block->descriptor);
		block->descriptor = -1;
	}
	block->present = !status;
	block->borrowed = block->created;
	return went_well(status, "import memory", answer);
}

static bool renew_item(const struct item *item, struct answer *answer)
{
	return item->block &&
	       went_well(all_unmapped ? renew(item->block, item->numbers[0]) : 0, "create memory anew", answer) &&
	       give(item->block, answer);
}

static bool found(const struct item *item, struct answer *answer)
{
	return item->block && item->block->multicast &&
	       went_well(multicast_found(item->block, item->numbers[0], item->numbers[1]), "create a multicast object",
			 answer) &&
	       give(item->block, answer);
}

static bool join(struct answer *answer)
{
	FOR_EACH(struct block, block, &blocks)
		if (block->multicast && !went_well(multicast_join(block), "add a device to a multicast object", answer))
			return false;
	return true;
}

static int map_again(struct mapping *mapping)
{
	const struct span span = mapping->span;
	int status = CU(cuMemMap, span.first, span.size, mapping->offset, mapping->block->real, 0);

	if (!status && mapping->access_count &&
	    (status = CU(cuMemSetAccess, span.first, span.size, mapping->access, mapping->access_count)))
		CU(cuMemUnmap, span.first, span.size);
	mapping->present = !status;
	return status;
}

static bool map(struct answer *answer)
{
	FOR_EACH(struct block, block, &blocks)
		if (!block->present) {
			control_printf(&answer->why, "it has not been given all of its GPU memory");
			return false;
		}
	all_unmapped = false;
	FOR_EACH(struct block, block, &blocks)
		if (block->multicast && !went_well(multicast_bind(block), "bind multicast memory", answer))
			return false;
	FOR_EACH(struct mapping, mapping, &mappings)
		if (!mapping->present && !went_well(map_again(mapping), "map memory", answer))
			return false;
	parking_end();
	gate_end_absence();
	return true;
}

static const struct verb {
	const char *name;
	bool (*whole)(struct answer *answer);
	bool (*each)(const struct item *item, struct answer *answer);
	bool parts;
} verbs[] = {
	{ "list", list, NULL, false },
	{ "lend", NULL, lend, false },
	{ "release", release, NULL, true },
	{ "park", NULL, park, true },
	{ "adopt", NULL, adopt, true },
	{ "renew", NULL, renew_item, true },
	{ "found", NULL, found, true },
	{ "join", join, NULL, true },
	{ "map", map, NULL, true },
	{ 0 },
};

static bool for_each_item(const struct verb *verb, char *lines, const struct parcel *given, struct answer *answer)
{
	unsigned at = 0;

	for (char *line; (line = control_line(&lines)); at++) {
		struct item item = { .given = at < given->count ? given->fds[at] : -1 };

		if (control_number(&line, &item.name) && control_number(&line, &item.numbers[0]))
			control_number(&line, &item.numbers[1]);
		item.block = block_of(item.name);
		if ((!item.block && item.name > INT32_MAX) || !verb->each(&item, answer))
			return false;
	}
	return true;
}

bool parting_answer(const char *name, char *lines, const struct parcel *given, struct answer *answer)
{
	const struct verb *verb = verbs;

	while (verb->name && strcmp(verb->name, name))
		verb++;
	if (!verb->name) {
		control_printf(&answer->why, "its library is too old for '%s'", name);
		return false;
	}
	if (verb->parts && !gate_begin_absence()) {
		control_printf(&answer->why, "its gate is not closed on an idle GPU");
		return false;
	}
	if (verb->whole == list)
		export_ahead();
	LOCKED(&books);
	return (verb->whole ? verb->whole(answer) : for_each_item(verb, lines, given, answer)) && courier_flush(answer);
}
