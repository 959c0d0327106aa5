/* Protection domains and memory regions. */
#pragma once

#include "context.h"
#include "dmabufs.h"

#pragma weak ranksnap_gate_find_dmabuf
#pragma weak ranksnap_gate_export_dmabuf

struct pd {
	struct ibv_pd pub;
	struct list link;
	struct ibv_pd *real;
};

#define REAL_PD(pub) (((struct pd *)(pub))->real)

struct mr {
	struct ibv_mr pub;
	struct list link;
	struct ibv_mr *real; /* NULL also if its memory is gone */
	uint64_t iova;
	unsigned access;
	bool on_gpu, missing; /* missing: it is yet to be registered again */
	bool freed;           /* its GPU memory was gone while the GPU still worked */
	bool unpinnable;      /* at the last look */

	bool is_dmabuf;              /* `pub.addr` is then the offset into it, as libibverbs has it */
	int dmabuf;                  /* valid only while the region is being registered */
	struct dmabuf_origin origin; /* zero for one that the CUDA driver did not make */
};

static inline bool dmabuf_find(int fd, struct dmabuf_origin *origin)
{
	return ranksnap_gate_find_dmabuf && ranksnap_gate_find_dmabuf(fd, origin);
}

int pd_realize(struct pd *pd);
int mr_realize(struct mr *mr);
struct ibv_mr *mr_register_real(const struct mr *mr);
int advise_mr(struct ibv_pd *pd, enum ibv_advise_mr_advice advice, uint32_t flags, struct ibv_sge *sges,
	      uint32_t count);
