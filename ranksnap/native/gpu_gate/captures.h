#pragma once

#include <stdbool.h>

/* Whether any stream of the process is being captured. A wait for the GPU would then spoil the capture. */
bool captures_are_open(void) __attribute__((visibility("hidden")));
/* Whether work for this stream would go into a capture, or spoil one. */
bool stream_is_captured(void *stream) __attribute__((visibility("hidden")));
