/* What NCCL work each CUDA graph holds, so that the cut can count its replays. */
#pragma once

#include <stdbool.h>

#pragma GCC visibility push(hidden)

/* The stream has begun to be captured into a new graph. */
void graphs_begin(void *stream);
/* If the stream is being captured, notes that its graph has an NCCL kernel which nobody has counted. */
bool graphs_note_uncounted(void *stream);

#pragma GCC visibility pop
