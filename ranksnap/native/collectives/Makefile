NAME := collectives
include ../control/preload.mk
