/*
 * A libibverbs for machines without a device, to measure and to sanitize the verbs library over. Its
 * queue pairs deliver to each other inside the process, at once, or when a receive comes. It checks
 * keys and numbers, and aborts on a wrong one. Whenever the device is opened they start again near
 * the first, as on a freshly booted node, so that new ones collide with those of the application.
 */
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#undef ibv_reg_mr
#undef ibv_query_port

#define IDS 65536
#define RING 4096

struct cq {
	struct ibv_cq pub;
	unsigned first, end;
	struct ibv_wc entries[RING];
};

struct mr {
	struct ibv_mr pub;
	uint64_t iova;
	size_t mapped;
};

struct ah {
	struct ibv_ah pub;
	union ibv_gid gid;
};

struct request {
	uint64_t wr_id;
	struct ibv_sge sge;
	uint64_t inline_data;
};

struct ring {
	unsigned first, end;
	struct request entries[RING];
};

struct qp {
	struct ibv_qp pub;
	uint32_t peer, wished, options;
	uint16_t pkey_index;
	struct ring sends, receives;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct qp *qps[IDS];
static struct mr *mrs[IDS];
static uint32_t last_qp, last_key, openings;

static void complete(struct ibv_cq *pub, struct ibv_wc wc)
{
	struct cq *cq = (struct cq *)pub;

	if (cq->end - cq->first >= (unsigned)pub->cqe)
		abort();
	cq->entries[cq->end++ % RING] = wc;
}

static int is_registered(struct ibv_sge sge)
{
	const struct mr *mr = mrs[sge.lkey % IDS];

	return mr && sge.addr >= mr->iova && sge.addr + sge.length <= mr->iova + mr->pub.length;
}

/* A datagram is only its header. What is written to memory that the processor cannot touch is dropped. */
static void deliver_datagram(struct qp *from, const struct ibv_send_wr *wr)
{
	struct qp *to = wr->wr.ud.remote_qpn < IDS ? qps[wr->wr.ud.remote_qpn] : NULL;
	const union ibv_gid gid = ((struct ah *)wr->wr.ud.ah)->gid;
	struct ibv_grh header = { .version_tclass_flow = htobe32(6u << 28), .sgid = gid, .dgid = gid };
	const struct request *receive;
	const struct mr *mr;

	if (!to || to->receives.first == to->receives.end)
		abort();
	receive = &to->receives.entries[to->receives.first++ % RING];
	if (!is_registered(wr->sg_list[0]) || !is_registered(receive->sge))
		abort();
	mr = mrs[receive->sge.lkey % IDS];
	process_vm_writev(getpid(), &(struct iovec){ &header, sizeof(header) }, 1,
			  &(struct iovec){ (char *)mr->pub.addr + (receive->sge.addr - mr->iova), sizeof(header) }, 1, 0);
	complete(to->pub.recv_cq, (struct ibv_wc){ .wr_id = receive->wr_id, .opcode = IBV_WC_RECV, .qp_num = to->pub.qp_num,
						   .src_qp = from->pub.qp_num, .wc_flags = IBV_WC_GRH });
	complete(from->pub.send_cq, (struct ibv_wc){ .wr_id = wr->wr_id, .qp_num = from->pub.qp_num });
}

static void deliver(struct qp *from)
{
	struct qp *to = from ? qps[from->peer] : NULL;

	while (to && from->sends.first != from->sends.end && to->receives.first != to->receives.end) {
		const struct request *send = &from->sends.entries[from->sends.first++ % RING];
		const struct request *receive = &to->receives.entries[to->receives.first++ % RING];

		if (!is_registered(receive->sge) || to->peer != from->pub.qp_num)
			abort();
		memcpy((void *)receive->sge.addr, send->sge.addr ? (void *)send->sge.addr : &send->inline_data,
		       send->sge.length);
		complete(to->pub.recv_cq,
			 (struct ibv_wc){ .wr_id = receive->wr_id, .opcode = IBV_WC_RECV, .qp_num = to->pub.qp_num });
		complete(from->pub.send_cq, (struct ibv_wc){ .wr_id = send->wr_id, .qp_num = from->pub.qp_num });
	}
}

static int null_post_send(struct ibv_qp *pub, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
	struct qp *qp = (struct qp *)pub;

	(void)bad;
	pthread_mutex_lock(&lock);
	for (; wr && pub->qp_type == IBV_QPT_UD; wr = wr->next)
		deliver_datagram(qp, wr);
	for (; wr; wr = wr->next) {
		struct request *send = &qp->sends.entries[qp->sends.end++ % RING];

		if (!(wr->send_flags & IBV_SEND_SIGNALED))
			abort();
		*send = (struct request){ wr->wr_id, wr->sg_list[0], 0 };
		if (wr->send_flags & IBV_SEND_INLINE) {
			memcpy(&send->inline_data, (void *)send->sge.addr, send->sge.length);
			send->sge.addr = 0;
		} else if (!is_registered(send->sge)) {
			abort();
		}
	}
	deliver(qp);
	return pthread_mutex_unlock(&lock);
}

static int null_post_recv(struct ibv_qp *pub, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	struct qp *qp = (struct qp *)pub;

	(void)bad;
	pthread_mutex_lock(&lock);
	for (; wr; wr = wr->next)
		qp->receives.entries[qp->receives.end++ % RING] = (struct request){ wr->wr_id, wr->sg_list[0], 0 };
	deliver(qps[qp->peer]);
	return pthread_mutex_unlock(&lock);
}

static int null_poll_cq(struct ibv_cq *pub, int count, struct ibv_wc *wc)
{
	struct cq *cq = (struct cq *)pub;
	int got = 0;

	pthread_mutex_lock(&lock);
	while (got < count && cq->first != cq->end)
		wc[got++] = cq->entries[cq->first++ % RING];
	pthread_mutex_unlock(&lock);
	return got;
}

#define NEW(type, ...) ((type *)memcpy(malloc(sizeof(type)), &(type){ __VA_ARGS__ }, sizeof(type)))

/* A test may rename it. */
struct ibv_device null_provider_device = { .name = "null0", .ibdev_path = "/sys/class/infiniband/null0" };

struct ibv_device **ibv_get_device_list(int *count)
{
	static struct ibv_device *list[] = { &null_provider_device, NULL };

	if (count)
		*count = 1;
	return list;
}

void ibv_free_device_list(struct ibv_device **list) { (void)list; }
__be64 ibv_get_device_guid(struct ibv_device *pub) { return pub != NULL; }
int ibv_get_device_index(struct ibv_device *pub) { return pub != NULL; }

/* Where a test finds the descriptor, to put a placeholder in its place as CRIU would. */
_Atomic int null_provider_fd;

struct ibv_context *ibv_open_device(struct ibv_device *pub)
{
	pthread_mutex_lock(&lock);
	memset(qps, 0, sizeof(qps));
	memset(mrs, 0, sizeof(mrs));
	last_qp = last_key = openings++ % 3;
	null_provider_fd = open("/dev/null", O_RDWR);
	pthread_mutex_unlock(&lock);
	return NEW(struct ibv_context, .device = pub, .cmd_fd = null_provider_fd, .async_fd = eventfd(0, 0),
		   .num_comp_vectors = 1,
		   .ops = { .post_send = null_post_send, .post_recv = null_post_recv, .poll_cq = null_poll_cq });
}

int ibv_close_device(struct ibv_context *context)
{
	close(context->cmd_fd);
	close(context->async_fd);
	free(context);
	return 0;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr)
{
	*attr = (struct ibv_device_attr){ .max_cqe = RING };
	return !context;
}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event)
{
	(void)context, (void)event;
	return -1;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) { return NEW(struct ibv_pd, .context = context); }

struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *attr)
{
	return &NEW(struct ah, .pub.context = pd->context, .gid = attr->grh.dgid)->pub;
}

/* Where a test lists the regions that are to fail, as memory does that is gone or cannot be pinned. */
void *null_provider_unpinnable[8];

static struct ibv_mr *register_range(struct ibv_pd *pd, void *address, size_t length, uint64_t iova, unsigned access)
{
	struct mr *mr;

	(void)access;
	for (int i = 0; i < 8; i++)
		if (address == null_provider_unpinnable[i])
			return errno = EFAULT, NULL;
	mr = NEW(struct mr, .pub = { .context = pd->context, .addr = address, .length = length }, .iova = iova);
	pthread_mutex_lock(&lock);
	mr->pub.lkey = mr->pub.rkey = ++last_key;
	mrs[last_key % IDS] = mr;
	pthread_mutex_unlock(&lock);
	return &mr->pub;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *, void *, size_t, uint64_t, unsigned) __attribute__((alias("register_range")));

/* The fake CUDA driver's dma-buf names a file and a place in it. What is written to any other is dropped. */
struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length, uint64_t iova, int fd, int access)
{
	char text[4096] = "", *path, *memory;
	struct mr *mr;
	off_t place;

	if (pread(fd, text, sizeof(text) - 1, 0) < 0 && errno == EBADF)
		return NULL;
	place = strtoul(text, &path, 10);
	fd = open(path + !!*path, O_RDWR);
	memory = mmap(NULL, offset + length, PROT_READ | PROT_WRITE, MAP_SHARED | (*text ? 0 : MAP_ANONYMOUS), fd, place);
	close(fd);
	if (memory == MAP_FAILED)
		abort();
	mr = (struct mr *)register_range(pd, memory + offset, length, iova, access);
	mr->mapped = offset + length;
	return &mr->pub;
}

int ibv_dereg_mr(struct ibv_mr *mr)
{
	const size_t mapped = ((struct mr *)mr)->mapped;

	if (mapped)
		munmap((char *)mr->addr + mr->length - mapped, mapped);
	pthread_mutex_lock(&lock);
	mrs[mr->lkey % IDS] = NULL;
	free(mr);
	return pthread_mutex_unlock(&lock);
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int entries, void *cq_context,
			     struct ibv_comp_channel *channel, int vector)
{
	(void)channel, (void)vector;
	return &NEW(struct cq, .pub = { .context = context, .cq_context = cq_context, .cqe = entries })->pub;
}

int ibv_resize_cq(struct ibv_cq *cq, int entries)
{
	pthread_mutex_lock(&lock);
	cq->cqe = entries;
	return pthread_mutex_unlock(&lock);
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *init)
{
	struct qp *qp = calloc(1, sizeof(*qp));

	qp->pub = (struct ibv_qp){ .context = pd->context, .send_cq = init->send_cq, .recv_cq = init->recv_cq };
	qp->pub.qp_type = init->qp_type;
	pthread_mutex_lock(&lock);
	qp->pub.qp_num = last_qp = last_qp % (IDS - 1) + 1;
	qps[last_qp] = qp;
	pthread_mutex_unlock(&lock);
	return &qp->pub;
}

/* Where a test sets the card's ECE options, and sees the partition that a queue pair was last given. */
uint32_t null_provider_options;
int null_provider_pkey_index;

/* As on mlx5: the next change of state takes those of the options that the card has, and until then there are none. */
int ibv_set_ece(struct ibv_qp *pub, struct ibv_ece *ece)
{
	if (!null_provider_options)
		return errno = EOPNOTSUPP;
	((struct qp *)pub)->wished = ece->options;
	((struct qp *)pub)->options = 0;
	return 0;
}

int ibv_query_ece(struct ibv_qp *pub, struct ibv_ece *ece)
{
	*ece = (struct ibv_ece){ .vendor_id = 1, .options = ((struct qp *)pub)->options };
	return 0;
}

int ibv_query_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *pkey)
{
	(void)context, (void)port;
	*pkey = 0;
	return index < 128 ? 0 : -1;
}

int ibv_query_qp(struct ibv_qp *pub, struct ibv_qp_attr *attr, int mask, struct ibv_qp_init_attr *init)
{
	(void)mask, (void)init;
	*attr = (struct ibv_qp_attr){ .qp_state = pub->state, .pkey_index = ((struct qp *)pub)->pkey_index };
	return 0;
}

int ibv_modify_qp(struct ibv_qp *pub, struct ibv_qp_attr *attr, int mask)
{
	struct qp *qp = (struct qp *)pub;

	pthread_mutex_lock(&lock);
	if (qp->wished)
		qp->options = qp->wished & null_provider_options;
	qp->wished = 0;
	if (mask & IBV_QP_PKEY_INDEX)
		null_provider_pkey_index = qp->pkey_index = attr->pkey_index;
	pub->state = attr->qp_state;
	if (mask & IBV_QP_DEST_QPN)
		qp->peer = attr->dest_qp_num;
	return pthread_mutex_unlock(&lock);
}

int ibv_destroy_qp(struct ibv_qp *pub)
{
	pthread_mutex_lock(&lock);
	qps[pub->qp_num] = NULL;
	free(pub);
	return pthread_mutex_unlock(&lock);
}
