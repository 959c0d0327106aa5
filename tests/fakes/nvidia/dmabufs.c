/*
 * A dma-buf is a file that names the memory which is at its first address now, and the place in it. The device in
 * tests/native/verbs_null_provider.c reads that, so a region goes on using this memory whatever is mapped there later.
 */
#include "driver.h"

ENTRY(cuMemGetHandleForAddressRange, int *fd, uintptr_t start, size_t size, int type, uint64_t flags)
{
	const int fault = fault_at("dma-buf");

	CALL_IF(fault ?: check_context(current_context()));
	const struct mapping *first = mapping_at(start), *next = first;
	if (type != 1 || flags > 1 || !size || (start | size) % getpagesize())
		return INVALID_VALUE;
	while (next && next->start + next->size < start + size)
		next = next->context ? NULL : mapping_at(next->start + next->size);
	if (!next)
		return INVALID_VALUE;
	if ((*fd = memfd_create("dma-buf", MFD_CLOEXEC)) < 0)
		return OPERATING_SYSTEM;
	dprintf(*fd, "%lu %s/memory/%s", HEADER + start - first->start, driver_folder(), first->memory->facts.name);
	return OK;
}
