/* SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only */
/* Tells the job's tasks from all others, by their PID namespace. */
#pragma once

#include <linux/bpf.h>
#include <stdbool.h>

#include <bpf/bpf_core_read.h>
#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

/* The kernel lets no other kind of program read a task. */
char licence[] SEC("license") = "GPL";

/* The inode of the job's PID namespace. It is the only constant, and the loader sets it. */
const volatile __u32 job_namespace;

/* libbpf finds the fields of such a structure in the running kernel, by their names. */
#define OF_KERNEL __attribute__((preserve_access_index))

struct ns_common {
	unsigned int inum;
} OF_KERNEL;

struct pid_namespace {
	struct ns_common ns;
} OF_KERNEL;

struct upid {
	int nr;
	struct pid_namespace *ns;
} OF_KERNEL;

struct pid {
	unsigned int level;
	struct upid numbers[1];
} OF_KERNEL;

struct task_struct {
	struct task_struct *real_parent;
	struct pid *thread_pid;
} OF_KERNEL;

#define DEEPEST_NAMESPACE 32

/* A task in a namespace that the job has made is the job's too. */
static __always_inline bool is_of_job(struct task_struct *task)
{
	struct pid *pid = BPF_CORE_READ(task, thread_pid);
	unsigned int level = BPF_CORE_READ(pid, level);
	void *numbers = (void *)pid + bpf_core_field_offset(pid->numbers);

	for (unsigned int i = 1; i <= DEEPEST_NAMESPACE && i <= level; i++) {
		struct upid *number = numbers + i * bpf_core_type_size(struct upid);

		if (BPF_CORE_READ(number, ns, ns.inum) == job_namespace)
			return true;
	}
	return false;
}

/* An IPv4 address is mapped into IPv6. */
struct address {
	__be32 words[4];
};

struct endpoint {
	struct address address;
	__u16 protocol;
	__u16 port; /* in the host's byte order */
};

static __always_inline struct address mapped(__be32 ip)
{
	return (struct address){ { 0, 0, bpf_htonl(0xffff), ip } };
}
