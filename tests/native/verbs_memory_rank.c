/*
 * Uses the verbs library over the null provider, with memory of several kinds. The processor cannot touch
 * the two regions of "GPU memory". It answers each line of its standard input with a number:
 *
 *   register REGION   registers `gpu`, `gpu2`, `spare` or `offset`; the last has an address of its own
 *   refuse REGION     from now on the device cannot pin it; `allow` undoes that
 *   unmap REGION      frees it, and leaves it registered as a cache would
 *   receive REGION    posts a datagram's receive into it. `host` is registered from the start
 *   send REGION       posts an empty datagram from it
 *   count             polls, and gives the number of datagrams that have come
 *   exchange REGION   receives into it, sends from `host`, and gives the count once it has risen
 *   sender            1 if the last datagram's completion named the QP that sent it
 *   source REGION     the last byte of the sender's GID, in the header there
 *   reply             answers to the QP that the last completion named; 1 if that reaches the sender
 *   opcode NUMBER     posts a lone request on a connected QP, and gives the error
 *   restore           puts a placeholder in place of the device, as CRIU does
 */
#include <dlfcn.h>
#include <sys/eventfd.h>
#include <sys/mman.h>

#include "../rdma/programs/link.h"

#define PAGE 4096
#define IS(word, name) (!strcmp(word, name))

void claim_as_gpu_memory(void *address, size_t length);

enum { GPU, GPU2, HOST, SPARE, OFFSET, REGIONS };

static struct region {
	const char *name;
	char *memory;
	uint64_t iova;
	struct ibv_mr *mr;
} regions[REGIONS] = { { .name = "gpu" }, { .name = "gpu2" }, { .name = "host" }, { .name = "spare" }, { .name = "offset" } };

static struct ibv_pd *pd;
static struct ibv_cq *cq;
static struct ibv_ah *ah;
static struct ibv_qp *from, *to, *connected;
static struct ibv_wc last;
static unsigned long received;

static void *provider(const char *name)
{
	return dlsym(dlopen("libibverbs.so.1", RTLD_NOW), name);
}

static struct ibv_qp *make_qp(enum ibv_qp_type type)
{
	struct ibv_qp_init_attr init = { .send_cq = cq, .recv_cq = cq, .cap = { 8, 8, 1, 1, 0 }, .qp_type = type };
	struct ibv_qp *qp = ibv_create_qp(pd, &init);

	CHECK(qp);
	for (enum ibv_qp_state state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++)
		CHECK(!ibv_modify_qp(qp, &(struct ibv_qp_attr){ .qp_state = state, .port_num = 1 },
				     IBV_QP_STATE | IBV_QP_PORT));
	return qp;
}

static void register_region(struct region *region)
{
	CHECK(region->mr = ibv_reg_mr_iova2(pd, region->memory, PAGE, region->iova, IBV_ACCESS_LOCAL_WRITE));
}

static void receive_into(struct ibv_qp *qp, const struct region *region)
{
	struct ibv_sge sge = { region->iova, sizeof(struct ibv_grh), region->mr->lkey };
	struct ibv_recv_wr wr = { .sg_list = &sge, .num_sge = 1 }, *bad;

	CHECK(!ibv_post_recv(qp, &wr, &bad));
}

static int post(struct ibv_qp *qp, const struct region *region, enum ibv_wr_opcode opcode, uint32_t peer)
{
	struct ibv_sge sge = { region->iova, 0, region->mr->lkey };
	struct ibv_send_wr *bad, wr = { .sg_list = &sge, .num_sge = 1, .opcode = opcode, .wr.ud = { ah, peer, 0 } };

	return ibv_post_send(qp, &wr, &bad);
}

static unsigned long count(void)
{
	for (struct ibv_wc wc; ibv_poll_cq(cq, 1, &wc); last = wc, received++)
		CHECK(wc.status == IBV_WC_SUCCESS && wc.opcode == IBV_WC_RECV);
	return received;
}

static unsigned long round_trip(struct ibv_qp *sender, uint32_t number, struct ibv_qp *receiver, struct region *region)
{
	const unsigned long before = count();

	receive_into(receiver, region);
	CHECK(!post(sender, &regions[HOST], IBV_WR_SEND, number));
	while (count() == before)
		usleep(1000);
	return received;
}

static unsigned long obey(const char *command, const char *word)
{
	struct region *region = regions;
	void **unpinnable = provider("null_provider_unpinnable");

	while (region < regions + OFFSET && !IS(word, region->name))
		region++;
	if (IS(command, "register"))
		register_region(region);
	if (IS(command, "refuse") || IS(command, "allow") || IS(command, "unmap"))
		unpinnable[region - regions] = IS(command, "allow") ? NULL : region->memory;
	if (IS(command, "unmap"))
		CHECK(!munmap(region->memory, PAGE));
	if (IS(command, "receive"))
		receive_into(to, region);
	if (IS(command, "send"))
		CHECK(!post(from, region, IBV_WR_SEND, to->qp_num));
	if (IS(command, "exchange"))
		return round_trip(from, to->qp_num, to, region);
	if (IS(command, "sender"))
		return last.src_qp == from->qp_num;
	if (IS(command, "source"))
		return ((struct ibv_grh *)region->memory)->sgid.raw[15];
	if (IS(command, "reply"))
		return round_trip(to, last.src_qp, from, &regions[HOST]) && last.qp_num == from->qp_num;
	if (IS(command, "opcode"))
		return post(connected, &regions[HOST], atoi(word), 0);
	if (IS(command, "restore"))
		CHECK(dup2(eventfd(0, 0), *(int *)provider("null_provider_fd")) >= 0);
	return IS(command, "count") ? count() : 0;
}

int main(void)
{
	struct ibv_context *context = ibv_open_device(*ibv_get_device_list(NULL));
	struct ibv_ah_attr own = { .is_global = 1, .port_num = 1, .grh.dgid.raw = { 0xfe, 0x80, [15] = 1 } };
	char *memory = mmap(NULL, REGIONS * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	for (int i = 0; i < REGIONS; i++) {
		regions[i].memory = memory + i * PAGE;
		regions[i].iova = i == OFFSET ? PAGE : (uintptr_t)regions[i].memory;
	}
	CHECK(!mprotect(memory, HOST * PAGE, PROT_NONE));
	claim_as_gpu_memory(memory, HOST * PAGE);
	CHECK((pd = ibv_alloc_pd(context)) && (cq = ibv_create_cq(context, 16, NULL, NULL, 0)));
	CHECK(ah = ibv_create_ah(pd, &own));
	from = make_qp(IBV_QPT_UD), to = make_qp(IBV_QPT_UD), connected = make_qp(IBV_QPT_RC);
	register_region(&regions[HOST]);
	for (char line[64]; fgets(line, sizeof(line), stdin); fflush(stdout)) {
		char command[64] = "", word[64] = "";

		sscanf(line, "%s %s", command, word);
		printf("%lu\n", obey(command, word));
	}
	return 0;
}
