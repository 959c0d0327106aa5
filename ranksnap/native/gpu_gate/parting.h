#pragma once

#include "courier.h"

/* Carries out one request, on the courier's thread. If it fails, `answer->why` says why. */
bool parting_answer(const char *verb, char *lines, const struct parcel *given, struct answer *answer)
	__attribute__((visibility("hidden")));
