NAME := gpu_gate
include ../control/preload.mk
