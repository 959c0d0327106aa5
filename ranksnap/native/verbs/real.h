/* The installed libibverbs. It is loaded on first use, so that a process without RDMA needs none. */
#pragma once

#include <infiniband/verbs.h>

#undef ibv_query_port
#undef ibv_reg_mr
#undef ibv_reg_mr_iova

/* Not in the public header, but rdma-core's own tools and bindings call it. */
int ibv_query_gid_type(struct ibv_context *context, uint8_t port, unsigned int index, int *type);

#define REAL_FUNCTIONS(X)                                                                                  \
	X(_ibv_query_gid_ex) X(_ibv_query_gid_table) X(ibv_ack_async_event) X(ibv_ack_cq_events)            \
	X(ibv_alloc_pd) X(ibv_attach_mcast) X(ibv_close_device) X(ibv_create_ah) X(ibv_create_ah_from_wc)   \
	X(ibv_create_comp_channel) X(ibv_create_cq) X(ibv_create_qp) X(ibv_create_srq) X(ibv_dealloc_pd)    \
	X(ibv_dereg_mr) X(ibv_destroy_ah) X(ibv_destroy_comp_channel) X(ibv_destroy_cq) X(ibv_destroy_qp)   \
	X(ibv_destroy_srq) X(ibv_detach_mcast) X(ibv_free_device_list) X(ibv_get_async_event)               \
	X(ibv_get_cq_event) X(ibv_get_device_guid) X(ibv_get_device_index) X(ibv_get_device_list)           \
	X(ibv_get_pkey_index) X(ibv_init_ah_from_wc) X(ibv_modify_qp) X(ibv_modify_srq) X(ibv_open_device)  \
	X(ibv_qp_to_qp_ex) X(ibv_query_device) X(ibv_query_gid) X(ibv_query_gid_type) X(ibv_query_pkey)     \
	X(ibv_query_port) X(ibv_query_qp) X(ibv_query_qp_data_in_order) X(ibv_query_srq) X(ibv_reg_mr)      \
	X(ibv_reg_mr_iova) X(ibv_reg_mr_iova2) X(ibv_rereg_mr) X(ibv_resize_cq) X(ibv_resolve_eth_l2_from_gid)

struct real_functions {
	void *library;
#define MEMBER(name) __typeof__(name) *name;
	REAL_FUNCTIONS(MEMBER)
#undef MEMBER
};

/* All members are NULL if libibverbs is not installed. */
const struct real_functions *real_verbs(void);
#define REAL(name) (real_verbs()->name)

/* Looks in one library, past this library's own dlsym. */
void *real_symbol(void *library, const char *name);
