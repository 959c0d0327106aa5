// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
/*
 * Translates between the endpoints that a moved job knows and the real ones, in the system calls that carry
 * an address. No packet passes through here. `node/network/translation.py` fills the tables.
 */
#include <linux/errno.h>
#include <linux/in.h>

#include "job.h"

enum { REFUSE, PROCEED };
enum { OWN_MEMBER = 0 };

struct lead {
	struct address address;
	__u32 member;
};

struct port_of_member {
	__u32 member;
	__u16 protocol;
	__u16 port;
};

#define TABLE(name, kind, from, to)        \
	struct {                           \
		__uint(type, kind);        \
		__uint(max_entries, 4096); \
		__type(key, from);         \
		__type(value, to);         \
	} name SEC(".maps")

TABLE(real_of, BPF_MAP_TYPE_HASH, struct address, struct lead);
TABLE(shown_for, BPF_MAP_TYPE_HASH, struct address, struct lead);
/* It holds both directions of each swap. */
TABLE(swaps, BPF_MAP_TYPE_HASH, struct port_of_member, __u16);
/* What listens at an address that the job has left, and is not the job's. */
TABLE(services, BPF_MAP_TYPE_HASH, struct endpoint, __u8);
/* Those of this member's addresses. The job's other members could not reach a listener on such a port. */
TABLE(taken, BPF_MAP_TYPE_HASH, struct port_of_member, __u8);
/* Senders of datagrams from an address that the job has left, which must get their answers. */
TABLE(strangers, BPF_MAP_TYPE_LRU_HASH, struct endpoint, __u8);

/* Several known addresses can lead to one real one. A socket is shown the one that it last asked for. */
struct destination {
	struct endpoint asked, real;
};

struct {
	__uint(type, BPF_MAP_TYPE_SK_STORAGE);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__type(key, int);
	__type(value, struct destination);
} destinations SEC(".maps");

static __always_inline bool same(const struct endpoint *a, const struct endpoint *b)
{
	const __be32 *x = a->address.words, *y = b->address.words;

	return x[0] == y[0] && x[1] == y[1] && x[2] == y[2] && x[3] == y[3] && a->port == b->port;
}

/* A loopback or a wildcard address. */
static __always_inline bool means_here(const struct address *address)
{
	__u32 third = bpf_ntohl(address->words[2]), last = bpf_ntohl(address->words[3]);

	if (address->words[0] || address->words[1])
		return false;
	return third == 0xffff ? !last || last >> 24 == 127 : !third && last <= 1;
}

static __always_inline void swap_port(struct endpoint *end, __u32 member)
{
	struct port_of_member key = { member, end->protocol, end->port };
	__u16 *other = bpf_map_lookup_elem(&swaps, &key);

	if (other)
		end->port = *other;
}

/* Either way: `table` is `real_of` or `shown_for`. */
static __always_inline void translate_peer(struct endpoint *end, void *table)
{
	struct lead *lead = bpf_map_lookup_elem(table, &end->address);

	if (!lead) {
		if (means_here(&end->address))
			swap_port(end, OWN_MEMBER);
	} else if (!bpf_map_lookup_elem(&services, end) && !bpf_map_lookup_elem(&strangers, end)) {
		end->address = lead->address;
		swap_port(end, lead->member);
	}
}

static __always_inline void translate_own(struct address *address, void *table)
{
	struct lead *lead = bpf_map_lookup_elem(table, address);

	if (lead && lead->member == OWN_MEMBER)
		*address = lead->address;
}

typedef volatile struct bpf_sock_addr call;

static __always_inline void to_bind(call *ctx __attribute__((unused)), struct endpoint *end)
{
	translate_own(&end->address, &real_of);
	swap_port(end, OWN_MEMBER);
}

static __always_inline void to_name(call *ctx __attribute__((unused)), struct endpoint *end)
{
	translate_own(&end->address, &shown_for);
	swap_port(end, OWN_MEMBER);
}

static __always_inline void to_reach(call *ctx, struct endpoint *end)
{
	struct destination *last = bpf_sk_storage_get(&destinations, ctx->sk, 0, BPF_SK_STORAGE_GET_F_CREATE);

	if (last)
		last->asked = *end;
	translate_peer(end, &real_of);
	if (last)
		last->real = *end;
}

static __always_inline void to_show(call *ctx, struct endpoint *end)
{
	struct destination *last = bpf_sk_storage_get(&destinations, ctx->sk, 0, 0);
	__u8 yes = 1;

	if (last && same(&last->real, end))
		*end = last->asked;
	else if (end->protocol == IPPROTO_UDP && bpf_map_lookup_elem(&real_of, &end->address) &&
		 !bpf_map_lookup_elem(&shown_for, &end->address))
		bpf_map_update_elem(&strangers, end, &yes, BPF_NOEXIST);
	else
		translate_peer(end, &shown_for);
}

static __always_inline struct endpoint endpoint_in(call *ctx, int version)
{
	struct endpoint end = { .protocol = ctx->protocol, .port = bpf_ntohs(ctx->user_port) };

	if (version == 4)
		end.address = mapped(ctx->user_ip4);
	else
		end.address = (struct address){ { ctx->user_ip6[0], ctx->user_ip6[1], ctx->user_ip6[2], ctx->user_ip6[3] } };
	return end;
}

static __always_inline void put_endpoint(call *ctx, int version, const struct endpoint *end)
{
	ctx->user_port = bpf_htons(end->port);
	if (version == 4) {
		ctx->user_ip4 = end->address.words[3];
		return;
	}
	ctx->user_ip6[0] = end->address.words[0];
	ctx->user_ip6[1] = end->address.words[1];
	ctx->user_ip6[2] = end->address.words[2];
	ctx->user_ip6[3] = end->address.words[3];
}

/* A datagram's source, which a socket has from `bind` or from the sender's IP_PKTINFO. */
static __always_inline void translate_source(call *ctx, int version)
{
	struct address source;

	if (version == 4) {
		source = mapped(ctx->msg_src_ip4);
		translate_own(&source, &real_of);
		ctx->msg_src_ip4 = source.words[3];
		return;
	}
	source = (struct address){ { ctx->msg_src_ip6[0], ctx->msg_src_ip6[1], ctx->msg_src_ip6[2], ctx->msg_src_ip6[3] } };
	translate_own(&source, &real_of);
	ctx->msg_src_ip6[0] = source.words[0];
	ctx->msg_src_ip6[1] = source.words[1];
	ctx->msg_src_ip6[2] = source.words[2];
	ctx->msg_src_ip6[3] = source.words[3];
}

enum bpf_func_id___6_1 { BPF_FUNC_user_ringbuf_drain___6_1 };

static __always_inline bool is_taken(const struct endpoint *end)
{
	struct port_of_member key = { OWN_MEMBER, end->protocol, end->port };
	bool loopback = means_here(&end->address) && end->address.words[3];

	if (loopback || !bpf_map_lookup_elem(&taken, &key))
		return false;
	/* Before Linux 6.1, the error can only be EPERM. */
	if (bpf_core_enum_value_exists(enum bpf_func_id___6_1, BPF_FUNC_user_ringbuf_drain___6_1))
		bpf_set_retval(-EADDRINUSE);
	return true;
}

/* CRIU runs in the job's namespace too, and must see what is real. Its parent is outside. */
static __always_inline bool is_translated(void)
{
	struct task_struct *task = (void *)bpf_get_current_task();

	return is_of_job(BPF_CORE_READ(task, real_parent));
}

#define HOOK(name, version, change, first)                          \
	SEC("cgroup/" #name #version)                               \
	int name##version(struct bpf_sock_addr *ctx)                \
	{                                                           \
		if (!is_translated())                               \
			return PROCEED;                             \
		struct endpoint end = endpoint_in(ctx, version);    \
		first;                                              \
		change(ctx, &end);                                  \
		put_endpoint(ctx, version, &end);                   \
		return PROCEED;                                     \
	}

#define HOOKS(version)                                                   \
	HOOK(bind, version, to_bind, if (is_taken(&end)) return REFUSE)  \
	HOOK(getsockname, version, to_name, )                            \
	HOOK(connect, version, to_reach, )                               \
	HOOK(sendmsg, version, to_reach, translate_source(ctx, version)) \
	HOOK(getpeername, version, to_show, )                            \
	HOOK(recvmsg, version, to_show, )

HOOKS(4)
HOOKS(6)
