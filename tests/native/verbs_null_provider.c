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
	uint32_t peer;
	struct ring sends, receives;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct ibv_device device = { .name = "null0" };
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

struct ibv_device **ibv_get_device_list(int *count)
{
	static struct ibv_device *list[] = { &device, NULL };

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

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *address, size_t length, uint64_t iova, unsigned access)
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

int ibv_dereg_mr(struct ibv_mr *mr)
{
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

int ibv_modify_qp(struct ibv_qp *pub, struct ibv_qp_attr *attr, int mask)
{
	pthread_mutex_lock(&lock);
	pub->state = attr->qp_state;
	if (mask & IBV_QP_DEST_QPN)
		((struct qp *)pub)->peer = attr->dest_qp_num;
	return pthread_mutex_unlock(&lock);
}

int ibv_destroy_qp(struct ibv_qp *pub)
{
	pthread_mutex_lock(&lock);
	qps[pub->qp_num] = NULL;
	free(pub);
	return pthread_mutex_unlock(&lock);
}
