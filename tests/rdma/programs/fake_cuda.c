/* Stands in for the one driver call that tells the verbs library which memory is on a GPU. */
#include <stddef.h>
#include <stdint.h>

static uintptr_t start, end;

void claim_as_gpu_memory(void *address, size_t length)
{
	start = (uintptr_t)address;
	end = start + length;
}

int cuPointerGetAttribute(unsigned *value, int attribute, uintptr_t address)
{
	enum { SUCCESS, INVALID_VALUE, MEMORY_TYPE = 2, DEVICE = 2 };

	if (attribute != MEMORY_TYPE || address < start || address >= end)
		return INVALID_VALUE;
	*value = DEVICE;
	return SUCCESS;
}
