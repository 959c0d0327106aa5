/* A multicast object over the node's GPUs. A load through it sums their memory, and a store reaches them all. */
#include "library.h"

static struct { uint64_t terms[WORDS], sum[WORDS]; } *own, *everyones;
static uint64_t team;

void nvls_connect(void)
{
	struct { unsigned devices; uint64_t size, handle_types, flags; } properties = { GPUS, PAGE, AS_DESCRIPTOR, 0 };

	CU(cuMulticastGetGranularity, &properties.size, &properties, 1);
	if (device == 0) {
		CU(cuMulticastCreate, &team, &properties);
		proxy_offer(TEAM, team);
	} else {
		team = proxy_import(0, TEAM);
	}
	CU(cuMulticastAddDevice, team, device);
	const uint64_t memory = create(AT_DEVICE);
	own = map(memory, AT_DEVICE);
	CU(cuMulticastBindMem, team, 0, memory, 0, PAGE, 0);
	everyones = map(team, AT_DEVICE);
}

void nvls_sum(const void *in, void *out, bool leads)
{
	launch("copy_bytes", own->terms, in, BYTES);
	p2p_barrier();
	if (leads) {
		CU(cuMemsetD8, out, 0, BYTES);
		launch("add_words", out, everyones->terms, WORDS);
		launch("copy_bytes", everyones->sum, out, BYTES);
	}
	p2p_barrier();
	launch("copy_bytes", out, own->sum, BYTES);
}

void nvls_free(void)
{
	CU(cuMulticastUnbind, team, device, 0, PAGE);
	free_mapped(own);
	CU(cuMemUnmap, everyones, PAGE);
	CU(cuMemAddressFree, everyones, PAGE);
	CU(cuMemRelease, team);
}
