PRELOAD := verbs
EXPORTS := dlsym dlvsym gdr_open
EXPORTS += ibv_get_device_list ibv_free_device_list ibv_get_device_guid ibv_get_device_index
EXPORTS += ibv_open_device ibv_close_device ibv_query_device ibv_query_port ibv_query_port_speed
EXPORTS += ibv_query_gid ibv_query_gid_type _ibv_query_gid_ex _ibv_query_gid_table ibv_query_pkey ibv_get_pkey_index
EXPORTS += ibv_alloc_pd ibv_dealloc_pd ibv_reg_mr ibv_reg_mr_iova ibv_reg_mr_iova2 ibv_rereg_mr ibv_dereg_mr
EXPORTS += ibv_reg_dmabuf_mr
EXPORTS += ibv_create_comp_channel ibv_destroy_comp_channel ibv_get_cq_event ibv_get_async_event
EXPORTS += ibv_create_cq ibv_resize_cq ibv_destroy_cq
EXPORTS += ibv_create_srq ibv_modify_srq ibv_query_srq ibv_destroy_srq
EXPORTS += ibv_create_qp ibv_modify_qp ibv_query_qp ibv_destroy_qp ibv_query_ece ibv_set_ece
EXPORTS += ibv_qp_to_qp_ex ibv_query_qp_data_in_order ibv_attach_mcast ibv_detach_mcast
EXPORTS += ibv_create_ah ibv_destroy_ah ibv_init_ah_from_wc ibv_create_ah_from_wc ibv_resolve_eth_l2_from_gid
EXPORTS += ibv_import_device ibv_import_pd ibv_import_dm ibv_import_mr ibv_unimport_pd ibv_unimport_mr
EXPORTS += ibv_alloc_dmah ibv_reg_mr_ex ibv_alloc_buf ibv_reg_buf_mr
EXPORTS += _ibv_query_comp_cntr_caps ibv_create_comp_cntr ibv_qp_attach_comp_cntr
include ../library.mk
