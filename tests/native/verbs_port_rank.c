/*
 * Uses a port's tables and options over the null provider. It answers each line of its input with a number:
 *
 *   connect PKEY_INDEX OPTIONS  makes a QP with that partition, which asks for those ECE options. Gives the error
 *   wish OPTIONS                asks for options, and changes no state; `change` then does
 *   options, index              what the QP says of its options, and of its partition's index
 *   used                        the index that the device was last given
 *   key INDEX, find KEY         look in the table of partitions
 *   read PATH, stream PATH      the number in a file, by open and by fopen; -1 if there is none
 *   exists PATH                 asks through a pointer, for which a program at a fixed address has its own stub
 *   slot                        the last character of where the device's own folder leads, as NCCL resolves it
 *   card OPTIONS                from now on the device has these options; `name NAME` renames it
 *   restore                     puts a placeholder in place of the device, as CRIU does
 */
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/eventfd.h>

#include "../rdma/programs/link.h"

#define IS(name) (!strcmp(command, name))
#define PROVIDER(type, name) ((type *)dlsym(dlopen("libibverbs.so.1", RTLD_NOW), "null_provider_" name))

static struct ibv_context *context;
static struct ibv_qp *qp;

static int change(enum ibv_qp_state state, int mask, int pkey_index)
{
	struct ibv_qp_attr attr = { .qp_state = state, .port_num = 1, .pkey_index = pkey_index, .dest_qp_num = qp->qp_num,
				    .ah_attr = { .dlid = 5, .port_num = 1 } };

	return ibv_modify_qp(qp, &attr, IBV_QP_STATE | mask);
}

static int wish(uint32_t options)
{
	return ibv_set_ece(qp, &(struct ibv_ece){ .vendor_id = 1, .options = options });
}

static int connect_qp(int pkey_index, uint32_t options)
{
	struct ibv_cq *cq = ibv_create_cq(context, 2, NULL, NULL, 0);
	struct ibv_qp_init_attr init = { .send_cq = cq, .recv_cq = cq, .cap = { 1, 1, 1, 1, 0 }, .qp_type = IBV_QPT_RC };

	CHECK(qp = ibv_create_qp(ibv_alloc_pd(context), &init));
	return change(IBV_QPS_INIT, IBV_QP_PORT | IBV_QP_PKEY_INDEX, pkey_index) ?: (options ? wish(options) : 0) ?:
	       change(IBV_QPS_RTR, IBV_QP_AV | IBV_QP_DEST_QPN, 0) ?: change(IBV_QPS_RTS, 0, 0);
}

static long number_in(FILE *file)
{
	long number = -1;

	CHECK(!file || (fscanf(file, "%li", &number) >= 0 && !fclose(file)));
	return number;
}

static long slot(void)
{
	char path[4096], *found;

	sprintf(path, "%s/device", context->device->ibdev_path);
	return (found = realpath(path, NULL)) ? found[strlen(found) - 1] - '0' : -1;
}

static long obey(const char *command, const char *word, long first, long second)
{
	struct ibv_qp_attr attr;
	struct ibv_ece ece;
	int (*volatile ask)(const char *, int) = access;
	__be16 key;

	if (IS("card"))
		*PROVIDER(uint32_t, "options") = first;
	if (IS("name"))
		strcpy(PROVIDER(struct ibv_device, "device")->name, word);
	if (IS("restore"))
		CHECK(dup2(eventfd(0, 0), *PROVIDER(int, "fd")) >= 0);
	return IS("connect") ? connect_qp(first, second) :
	       IS("wish")    ? wish(first) :
	       IS("change")  ? change(IBV_QPS_RTS, 0, 0) :
	       IS("options") ? (ibv_query_ece(qp, &ece) ? -1L : ece.options) :
	       IS("index")   ? (ibv_query_qp(qp, &attr, IBV_QP_PKEY_INDEX, &(struct ibv_qp_init_attr){ 0 }) ? -1 : attr.pkey_index) :
	       IS("used")    ? *PROVIDER(int, "pkey_index") :
	       IS("key")     ? (ibv_query_pkey(context, 1, first, &key) ? -1 : be16toh(key)) :
	       IS("find")    ? ibv_get_pkey_index(context, 1, htobe16(first)) :
	       IS("read")    ? number_in(fdopen(open(word, O_RDONLY), "r")) :
	       IS("stream")  ? number_in(fopen(word, "r")) :
	       IS("exists")  ? !ask(word, F_OK) :
	       IS("slot")    ? slot() : 0;
}

int main(int argc, char **argv)
{
	if (argc > 1)
		obey("name", argv[1], 0, 0);
	CHECK(context = ibv_open_device(*ibv_get_device_list(NULL)));
	for (char line[256]; fgets(line, sizeof(line), stdin); fflush(stdout)) {
		char command[256] = "", word[256] = "";
		long second = 0;

		sscanf(line, "%s %s %li", command, word, &second);
		printf("%ld\n", obey(command, word, strtol(word, NULL, 0), second));
	}
	return 0;
}
