#pragma once

#include <stdint.h>

enum idleness {
	BUSY,
	IDLE,
	UNCERTAIN, /* the driver would not say */
};

/* Waits until the GPUs have done the work that they were given before the call. */
enum idleness idle_await(int64_t deadline) __attribute__((visibility("hidden")));
