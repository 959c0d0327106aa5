/* Copies, memsets and a few kernels. Each checks its memory when its turn comes, and a fault ends the process. */
#include "driver.h"

#define MOST_ARGUMENTS 3

struct launch {
	void (*run)(const struct launch *);
	uint64_t arguments[MOST_ARGUMENTS], blocks;
	bool is_kernel;
};

/* A run of addresses with one thing behind them. Plain host memory has no name. */
struct piece { size_t size, offset; char name[NAME_TEXT]; };

static bool may(const struct mapping *mapping, int access, bool is_kernel)
{
	const struct context *context = current_context();

	if (mapping->context && (!is_kernel || context->peers & 1 << mapping->context->device))
		return true;
	return (mapping->access[context->device] & access) == access;
}

static struct piece piece_at(const struct launch *launch, uintptr_t address, size_t size, int access)
{
	struct piece piece = { .size = size };

	pthread_mutex_lock(&mutex);
	const struct mapping *mapping = mapping_at(address);
	if (!mapping && (range_at(reservations, address) || (launch->is_kernel && !range_at(pinned, address))))
		gpu_fault("unmapped memory", address);
	if (mapping) {
		if (!may(mapping, access, launch->is_kernel))
			gpu_fault("memory without access", address);
		piece.offset = address - mapping->start;
		piece.size = size < mapping->size - piece.offset ? size : mapping->size - piece.offset;
		strcpy(piece.name, mapping->memory->facts.name);
	}
	pthread_mutex_unlock(&mutex);
	return piece;
}

/* False if the piece is a hole in its file, which costs nothing as long as nobody touches it. */
static bool may_have_data(struct piece piece)
{
	if (!*piece.name)
		return true;
	const int fd = ledger_open(piece.name);
	const off_t data = lseek(fd, HEADER + piece.offset, SEEK_DATA);
	close(fd);
	return data >= 0 && (size_t)data < HEADER + piece.offset + piece.size;
}

static size_t to_page_end(uintptr_t address, size_t size) { return size < PAGE - address % PAGE ? size : PAGE - address % PAGE; }

static void set_bytes(const struct launch *launch)
{
	uintptr_t to = launch->arguments[0], value = launch->arguments[1], size = launch->arguments[2];

	for (struct piece piece; size; to += piece.size, size -= piece.size) {
		piece = piece_at(launch, to, to_page_end(to, size), READ_WRITE);
		if (value || may_have_data(piece))
			memset((void *)to, value, piece.size);
	}
}

/* copy_bytes(void *to, const void *from, size_t size). A store to a multicast address reaches every device. */
static void copy_bytes(const struct launch *launch)
{
	uintptr_t to = launch->arguments[0], from = launch->arguments[1], size = launch->arguments[2];

	for (struct piece target; size; to += target.size, from += target.size, size -= target.size) {
		struct piece source = piece_at(launch, from, to_page_end(from, size), READ);
		target = piece_at(launch, to, source.size, READ_WRITE);
		if (*source.name == MULTICAST)
			gpu_fault("a plain load from a multicast address", from);
		if (*target.name == MULTICAST)
			multicast_store(target.name, target.offset, (void *)from, target.size);
		else if (target.size < PAGE || may_have_data(source))
			memmove((void *)to, (void *)from, target.size);
		else if (may_have_data(target))
			memset((void *)to, 0, target.size);
	}
}

/* add_words(uint64_t *to, const uint64_t *from, size_t count). A multicast address gives the sum over its devices. */
static void add_words(const struct launch *launch)
{
	uint64_t *to = (void *)launch->arguments[0], *from = (void *)launch->arguments[1];

	for (size_t left = launch->arguments[2], count; left; to += count, from += count, left -= count) {
		struct piece source = piece_at(launch, (uintptr_t)from, left * sizeof *to, READ);
		count = piece_at(launch, (uintptr_t)to, source.size, READ_WRITE).size / sizeof *to;
		if (*source.name == MULTICAST)
			multicast_sum(source.name, source.offset, to, count);
		else
			for (size_t i = 0; i < count; i++)
				to[i] += from[i];
	}
}

/* find_data(const void *base, uint8_t *flags), with a block for each page. */
static void find_data(const struct launch *launch)
{
	const char *page = (void *)launch->arguments[0];
	uint8_t *flag = (void *)launch->arguments[1];

	for (uint64_t block = 0; block < launch->blocks; block++, page += PAGE, flag++) {
		piece_at(launch, (uintptr_t)flag, 1, READ_WRITE);
		if (may_have_data(piece_at(launch, (uintptr_t)page, PAGE, READ)) && (*page || memcmp(page, page + 1, PAGE - 1)))
			*flag = 1;
	}
}

static const struct kernel { const char *name; void (*run)(const struct launch *); int arguments; } kernels[] = {
	{ "find_data", find_data, 2 }, { "copy_bytes", copy_bytes, 3 }, { "add_words", add_words, 3 }, { 0 },
};

static void run(void *launch)
{
	((struct launch *)launch)->run(launch);
	free(launch);
}

static void start(void *stream, struct launch launch) { enqueue(stream, run, memcpy(malloc(sizeof launch), &launch, sizeof launch)); }

static bool is_reserved(const void *pointer) { return range_at(reservations, (uintptr_t)pointer); }

static bool is_pageable(const void *pointer) { return !is_reserved(pointer) && !range_at(pinned, (uintptr_t)pointer); }

/* As in the real driver, a copy within the GPU never makes the host wait, and one with pageable memory always does. */
static int copy(void *to, const void *from, size_t size, void *stream, bool asynchronous)
{
	const int fault = fault_at("copy");

	CALL;
	if (is_pageable(to) && is_pageable(from))
		return memmove(to, from, size), OK;
	if (fault || check_context(current_context()))
		return fault ?: check_context(current_context());
	start(stream, (struct launch){ .run = copy_bytes, .arguments = { (uintptr_t)to, (uintptr_t)from, size } });
	if (asynchronous ? is_pageable(to) || is_pageable(from) : !is_reserved(to) || !is_reserved(from))
		await_stream(stream);
	return OK;
}

#define COPIES(plain, asynchronous)                                                                     \
	ENTRY(plain, void *to, const void *from, size_t size) { return copy(to, from, size, NULL, false); } \
	ENTRY(asynchronous, void *to, const void *from, size_t size, void *stream) { return copy(to, from, size, stream, true); }

COPIES(cuMemcpy, cuMemcpyAsync)
COPIES(cuMemcpyHtoD_v2, cuMemcpyHtoDAsync_v2)
COPIES(cuMemcpyDtoH_v2, cuMemcpyDtoHAsync_v2)
COPIES(cuMemcpyDtoD_v2, cuMemcpyDtoDAsync_v2)

ENTRY(cuMemsetD8Async, uintptr_t to, unsigned char value, size_t size, void *stream)
{
	CALL_IN_CONTEXT;
	start(stream, (struct launch){ .run = set_bytes, .arguments = { to, value, size } });
	return OK;
}

ENTRY(cuMemsetD8_v2, uintptr_t to, unsigned char value, size_t size) { return cuMemsetD8Async(to, value, size, NULL); }

/* A module is its text, and has those of the kernels above that the text names. */
ENTRY(cuModuleLoadData, char **module, const char *text)
{
	CALL_IN_CONTEXT;
	*module = strdup(text);
	return OK;
}

ENTRY(cuModuleGetFunction, const struct kernel **kernel, const char *module, const char *name)
{
	CALL_IN_CONTEXT;
	for (*kernel = kernels; (*kernel)->name; ++*kernel)
		if (!strcmp((*kernel)->name, name) && strstr(module, name))
			return OK;
	return NOT_FOUND;
}

ENTRY(cuLaunchKernel, const struct kernel *kernel, unsigned blocks, unsigned grid_y, unsigned grid_z, unsigned threads,
      unsigned block_y, unsigned block_z, unsigned shared __attribute__((unused)), void *stream, uint64_t **arguments, void **extra)
{
	const int fault = fault_at("launch");
	struct launch launch = { .run = kernel->run, .blocks = blocks, .is_kernel = true };

	CALL_IF(fault ?: check_context(current_context()));
	if (!blocks || grid_y != 1 || grid_z != 1 || threads * block_y * block_z - 1 >= 1024 || extra)
		return INVALID_VALUE;
	for (int i = 0; i < kernel->arguments; i++)
		launch.arguments[i] = *arguments[i];
	start(stream, launch);
	return OK;
}
