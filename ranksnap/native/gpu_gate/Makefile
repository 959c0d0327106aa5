PRELOAD := gpu_gate
EXPORTS := __gmon_start__ ranksnap_gate_driver_thread
EXPORTS += ranksnap_gate_note ranksnap_gate_backlog realpath
include ../library.mk
