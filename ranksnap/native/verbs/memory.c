#include "loaded.h"
#include "memory.h"

#define MAX_PARKED 256

int pd_realize(struct pd *pd)
{
	if (!pd->real)
		pd->real = REAL(ibv_alloc_pd)(to_context(pd->pub.context)->real);
	return pd->real ? 0 : errno;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
	struct pd *pd;

	if (!ours(context))
		return REAL(ibv_alloc_pd)(context);
	GATE();
	pd = calloc(1, sizeof(*pd));
	if (!pd)
		return NULL;
	pd->pub.context = context;
	if (pd_realize(pd))
		return discard(pd, errno);
	pd->pub.handle = pd->real->handle;
	list_append(&to_context(context)->pds, &pd->link);
	return &pd->pub;
}

int ibv_dealloc_pd(struct ibv_pd *pub)
{
	struct pd *pd = (struct pd *)pub;
	int error;

	if (!ours(pub->context))
		return REAL(ibv_dealloc_pd)(pub);
	GATE();
	/* The device does not know of regions whose memory was gone at a restore. */
	FOR_EACH(struct mr, mr, &to_context(pub->context)->mrs)
		if (mr->pub.pd == pub)
			return errno = EBUSY;
	error = REAL(ibv_dealloc_pd)(pd->real);
	if (error)
		return error;
	list_remove(&pd->link);
	free(pd);
	return 0;
}

/* Asks the CUDA driver, if the process has one. The call waits while the GPU is locked. */
static bool is_gpu_memory(void *address)
{
	enum { ATTRIBUTE_MEMORY_TYPE = 2, MEMORY_TYPE_DEVICE = 2 };
	int (*get_attribute)(void *, int, uintptr_t) = loaded_function(LIBCUDA, "cuPointerGetAttribute");
	unsigned type = 0;

	return get_attribute && !get_attribute(&type, ATTRIBUTE_MEMORY_TYPE, (uintptr_t)address) &&
	       type == MEMORY_TYPE_DEVICE;
}

struct ibv_mr *mr_register_real(const struct mr *mr)
{
	if (mr->is_dmabuf)
		return REAL(ibv_reg_dmabuf_mr)(REAL_PD(mr->pub.pd), (uintptr_t)mr->pub.addr, mr->pub.length, mr->iova,
					       mr->dmabuf, mr->access);
	return REAL(ibv_reg_mr_iova2)(REAL_PD(mr->pub.pd), mr->pub.addr, mr->pub.length, mr->iova, mr->access);
}

int mr_realize(struct mr *mr)
{
	if (!mr->real)
		mr->real = mr_register_real(mr);
	return mr->real ? 0 : errno ?: EINVAL;
}

/* Peers would translate such a key, taking it for an older region's. */
static bool has_published_key(const struct mr *mr)
{
	const struct map *keys = &to_context(mr->pub.context)->adapter->keys;

	return map_find(keys, mr->real->lkey) || map_find(keys, mr->real->rkey);
}

static void register_under_free_keys(struct mr *mr)
{
	struct ibv_mr *parked[MAX_PARKED];
	int count = 0, error;

	while ((mr->real = mr_register_real(mr)) && has_published_key(mr)) {
		parked[count++] = mr->real;
		mr->real = fail(ENOMEM);
		if (count == MAX_PARKED)
			break;
	}
	error = errno;
	while (count)
		REAL(ibv_dereg_mr)(parked[--count]);
	errno = error;
}

static void take_real_keys(struct mr *mr)
{
	mr->pub.handle = mr->real->handle;
	mr->pub.lkey = mr->real->lkey;
	mr->pub.rkey = mr->real->rkey;
}

/* A region that is not listed is never touched, so a table that cannot grow does no harm. */
static void list_for_datagrams(const struct mr *mr, bool listed)
{
	struct context *context = to_context(mr->pub.context);
	const uint64_t first = mr->access & IBV_ACCESS_ZERO_BASED ? 0 : mr->iova;

	SPIN_LOCKED(&context->host_regions_lock);
	if (listed && !mr->on_gpu)
		map_put(&context->host_regions, mr->pub.lkey, (uintptr_t)mr->pub.addr - first);
	else
		map_remove(&context->host_regions, mr->pub.lkey);
}

static struct ibv_mr *register_region(const struct mr *wanted)
{
	struct mr *mr = malloc(sizeof(*mr));

	if (!mr)
		return NULL;
	*mr = *wanted;
	GATE();
	gate_step_out(); /* pinning a large region takes seconds */
	register_under_free_keys(mr);
	gate_step_in();
	if (!mr->real)
		return discard(mr, errno);
	take_real_keys(mr);
	list_for_datagrams(mr, true);
	list_append(&to_context(mr->pub.context)->mrs, &mr->link);
	return &mr->pub;
}

static struct ibv_mr *register_memory(struct ibv_pd *pd, void *address, size_t length, uint64_t iova,
				      unsigned access)
{
	return register_region(&(struct mr){
		.pub = { .context = pd->context, .pd = pd, .addr = address, .length = length },
		.iova = iova,
		.access = access,
		.on_gpu = is_gpu_memory(address),
	});
}

/* NCCL and UCX first pass a descriptor of -1, and tell by the device's error whether it takes dma-bufs. */
struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length, uint64_t iova, int fd, int access)
{
	struct mr wanted = {
		.pub = { .context = pd->context, .pd = pd, .addr = (void *)(uintptr_t)offset, .length = length },
		.iova = iova,
		.access = access,
		.on_gpu = true,
		.is_dmabuf = true,
		.dmabuf = fd,
	};

	if (!ours(pd->context))
		return REAL(ibv_reg_dmabuf_mr)(pd, offset, length, iova, fd, access);
	dmabuf_find(fd, &wanted.origin);
	return register_region(&wanted);
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *address, size_t length, int access)
{
	if (!ours(pd->context))
		return REAL(ibv_reg_mr)(pd, address, length, access);
	return register_memory(pd, address, length, (uintptr_t)address, access);
}

struct ibv_mr *ibv_reg_mr_iova(struct ibv_pd *pd, void *address, size_t length, uint64_t iova, int access)
{
	if (!ours(pd->context))
		return REAL(ibv_reg_mr_iova)(pd, address, length, iova, access);
	return register_memory(pd, address, length, iova, access);
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *address, size_t length, uint64_t iova,
				unsigned access)
{
	if (!ours(pd->context))
		return REAL(ibv_reg_mr_iova2)(pd, address, length, iova, access);
	return register_memory(pd, address, length, iova, access);
}

int ibv_rereg_mr(struct ibv_mr *pub, int flags, struct ibv_pd *pd, void *address, size_t length, int access)
{
	const bool moves = flags & IBV_REREG_MR_CHANGE_TRANSLATION, rehomes = flags & IBV_REREG_MR_CHANGE_PD;
	struct mr *mr = (struct mr *)pub;
	uint32_t old_key;
	bool on_gpu;
	int result;

	if (!ours(pub->context))
		return REAL(ibv_rereg_mr)(pub, flags, pd, address, length, access);
	on_gpu = moves ? is_gpu_memory(address) : mr->on_gpu;
	GATE();
	if (!mr->real || mr->is_dmabuf || (rehomes && !pd)) {
		errno = EINVAL;
		return IBV_REREG_MR_ERR_INPUT;
	}
	old_key = mr->real->lkey;
	result = REAL(ibv_rereg_mr)(mr->real, flags, rehomes ? REAL_PD(pd) : NULL, address, length, access);
	if (result && result != IBV_REREG_MR_ERR_DO_FORK_OLD)
		return result;
	if (moves) {
		pub->addr = address;
		pub->length = length;
		mr->iova = (uintptr_t)address;
		mr->on_gpu = on_gpu;
		mr->freed = false;
	}
	if (rehomes)
		pub->pd = pd;
	if (flags & IBV_REREG_MR_CHANGE_ACCESS)
		mr->access = access;
	if (mr->real->lkey != old_key) {
		list_for_datagrams(mr, false);
		if (has_published_key(mr)) {
			REAL(ibv_dereg_mr)(mr->real);
			register_under_free_keys(mr);
			if (!mr->real)
				return IBV_REREG_MR_ERR_CMD;
		}
		take_real_keys(mr);
	}
	list_for_datagrams(mr, true);
	return result;
}

int ibv_dereg_mr(struct ibv_mr *pub)
{
	struct mr *mr = (struct mr *)pub;
	int error = 0;

	if (!ours(pub->context))
		return REAL(ibv_dereg_mr)(pub);
	GATE();
	list_remove(&mr->link);
	list_for_datagrams(mr, false);
	gate_step_out();
	if (mr->real)
		error = REAL(ibv_dereg_mr)(mr->real);
	gate_step_in();
	if (!error) {
		free(mr);
		return 0;
	}
	list_append(&to_context(pub->context)->mrs, &mr->link);
	list_for_datagrams(mr, true);
	return error;
}

int advise_mr(struct ibv_pd *pd, enum ibv_advise_mr_advice advice, uint32_t flags, struct ibv_sge *sges,
	      uint32_t count)
{
	int error = count ? 0 : EINVAL;

	GATE();
	gate_step_out();
	for (uint32_t i = 0; i < count && !error; i++) {
		struct ibv_sge sge = sges[i];

		sge.lkey = map_translate(&to_context(pd->context)->adapter->keys, sge.lkey);
		error = ibv_advise_mr(REAL_PD(pd), advice, flags, &sge, 1);
	}
	gate_step_in();
	return error;
}
