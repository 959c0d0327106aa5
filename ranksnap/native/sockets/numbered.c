// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
/* Lists the job's sockets whose port was asked for by number. No system call tells those from the rest. */
#include <linux/in.h>

#include "job.h"

enum { AF_INET = 2, AF_INET6 = 10, S_IFMT = 0170000, S_IFSOCK = 0140000 };
enum { SOCK_BINDPORT_LOCK = 8 };

struct in6_addr {
	__u32 words[4];
};

struct sock_common {
	__be32 skc_rcv_saddr;
	__u16 skc_num;
	unsigned short skc_family;
	__be16 skc_dport;
	struct in6_addr skc_v6_rcv_saddr;
} OF_KERNEL;

struct sock {
	struct sock_common __sk_common;
	__u8 sk_userlocks;
	__u16 sk_protocol;
} OF_KERNEL;

struct socket {
	struct file *file;
	struct sock *sk;
} OF_KERNEL;

struct inode {
	unsigned short i_mode;
} OF_KERNEL;

struct file {
	struct inode *f_inode;
	void *private_data;
} OF_KERNEL;

struct bpf_iter_meta {
	struct seq_file *seq;
} OF_KERNEL;

struct bpf_iter__task_file {
	struct bpf_iter_meta *meta;
	struct task_struct *task;
	struct file *file;
} OF_KERNEL;

SEC("iter/task_file")
int numbered(struct bpf_iter__task_file *at)
{
	struct task_struct *task = at->task;
	struct file *file = at->file;

	if (!task || !file || (BPF_CORE_READ(file, f_inode, i_mode) & S_IFMT) != S_IFSOCK || !is_of_job(task))
		return 0;
	struct socket *socket = BPF_CORE_READ(file, private_data);
	struct sock *sk = BPF_CORE_READ(socket, sk);
	unsigned short family = BPF_CORE_READ(sk, __sk_common.skc_family);
	struct endpoint local = {
		.address = mapped(BPF_CORE_READ(sk, __sk_common.skc_rcv_saddr)),
		.protocol = BPF_CORE_READ(sk, sk_protocol),
		.port = BPF_CORE_READ(sk, __sk_common.skc_num),
	};
	/* A connection is restored beside whatever else has its port. */
	bool needs_port = local.protocol == IPPROTO_UDP ||
			  (local.protocol == IPPROTO_TCP && !BPF_CORE_READ(sk, __sk_common.skc_dport));

	if ((family != AF_INET && family != AF_INET6) || !needs_port || !local.port ||
	    !(BPF_CORE_READ_BITFIELD_PROBED(sk, sk_userlocks) & SOCK_BINDPORT_LOCK))
		return 0;
	if (family == AF_INET6 && bpf_core_field_exists(sk->__sk_common.skc_v6_rcv_saddr))
		bpf_core_read(&local.address, sizeof(local.address), &sk->__sk_common.skc_v6_rcv_saddr);
	bpf_seq_write(at->meta->seq, &local, sizeof(local));
	return 0;
}
