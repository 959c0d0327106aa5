/*
 * A libnccl for the fake driver that makes the calls which the real one makes with its default settings.
 * It has one communicator, of one or two nodes, and one collective: the sum of WORDS 64-bit words.
 */
#pragma once
#include <pthread.h>
#include <stdint.h>

#include "../../rdma/programs/link.h"

#define WORDS 64
#define BYTES (WORDS * sizeof(uint64_t))
#define GPUS 8

struct unique_id { char text[128]; };

int ncclCommInitRank(void **comm, int size, struct unique_id id, int rank);
int ncclAllReduce(const void *in, void *out, size_t count, int type, int operation, void *comm, void *stream);
int ncclCommDestroy(void *comm);

/* How long a thread that polls sleeps between looks. An emulated machine needs it to be long. */
static inline void rest(void) { usleep(atoi(getenv("REST_MICROSECONDS") ?: "5000")); }

#pragma GCC visibility push(hidden)

#define PAGE (2UL << 20)
enum { AT_DEVICE = 1, AT_HOST_NUMA = 3, AS_DESCRIPTOR = 1 };

/* driver.c. Calls go through addresses from cuGetProcAddress, and every argument has 64 bits. */
void *entry(const char *name);
#define CU(name, ...) CHECK_EQUAL(((int (*)(uint64_t, uint64_t, uint64_t, uint64_t, uint64_t, uint64_t))entry(#name))(SIX(__VA_ARGS__, 0, 0, 0, 0, 0, 0)), 0)
#define SIX(a, b, c, d, e, f, ...) (uint64_t)(a), (uint64_t)(b), (uint64_t)(c), (uint64_t)(d), (uint64_t)(e), (uint64_t)(f)

extern int device;
void driver_start(void);
void driver_join(void);
bool device_has(int attribute);
uint64_t create(int location);
void *map(uint64_t handle, int location);
void free_mapped(void *address);
void launch(const char *kernel, void *to, const void *from, size_t amount);

/* proxy.c */
enum offer { INBOX, FIFO, TEAM, OFFERS };
void proxy_start(const char *name);
void proxy_offer(enum offer offer, uint64_t handle);
uint64_t proxy_import(int peer, enum offer offer);

/* p2p.c */
void p2p_connect(void);
void p2p_reconnect(int peer);
void p2p_barrier(void);
void p2p_sum(const void *in, void *out);
void p2p_free(void);

/* nvls.c */
void nvls_connect(void);
void nvls_sum(const void *in, void *out, bool leads);
void nvls_free(void);

/* progress.c */
void progress_start(bool with_net);
void progress_exchange(void *sum);
void progress_stop(void);

/* net.c */
struct net_buffers { uint64_t sent[WORDS], received[2][WORDS], pattern, echo; };
struct net_buffers *net_connect(bool listens);
void net_send(uint64_t number);
uint64_t net_progress(void);
void net_free(void);

extern int node;

#pragma GCC visibility pop
