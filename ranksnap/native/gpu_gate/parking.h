#pragma once

/* In between, a thread that touches unmapped memory waits, and then tries again. Both may be repeated. */
void parking_begin(void) __attribute__((visibility("hidden")));
void parking_end(void) __attribute__((visibility("hidden")));
