#pragma once

#include <stdbool.h>

bool hosts_load(void);
/* Rewrites an IPv6 address, or an IPv4 one that is mapped into it, if the job knows one of its nodes by it. */
void hosts_convert(void *ip, bool from_real);
