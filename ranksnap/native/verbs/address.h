/* Addresses and their handles. */
#pragma once

#include "slot.h"

/* Queue pair numbers have 24 bits. This one marks a datagram's sender as a real number, which no table lists. */
#define UNTRANSLATED_QP (1u << 24)

struct ah {
	struct ibv_ah pub;
	struct ibv_ah *real;
	const struct adapter *peer;
	struct list link;
	struct ibv_ah_attr attr;
};

const struct adapter *peer_adapter(const struct ibv_ah_attr *virtual);
int address_to_real(const struct context *context, struct ibv_ah_attr *attr, uint8_t port);
void address_to_virtual(const struct device *device, struct ibv_ah_attr *attr);
/* Rewrites an address if it is one of the job's, and then returns its entry. */
const struct address *convert_gid(void *bytes, bool from_real);
int ah_realize(struct ah *ah);
void datagram_to_virtual(struct context *context, struct ibv_wc *wc, const struct receive_slot *slot);
