#pragma once

#include "blocks.h"

/*
 * For a borrowed block that is not mapped, and to which no other process has a reference. Where the GPU has no
 * room for a second copy, the contents go by way of the host, if they are within `host_bytes`. A block
 * that cannot be renewed stays as it is. It fails only with the contents on the host, and may then be repeated.
 */
int renew(struct block *block, size_t host_bytes) __attribute__((visibility("hidden")));
