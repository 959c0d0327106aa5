PRELOAD := gpu_gate
EXPORTS := __gmon_start__ ranksnap_gate_driver_thread
EXPORTS += ranksnap_gate_note ranksnap_gate_backlog realpath
EXPORTS += ranksnap_gate_find_dmabuf ranksnap_gate_export_dmabuf
include ../library.mk
