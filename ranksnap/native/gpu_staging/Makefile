NAME := gpu_staging
include ../control/preload.mk
