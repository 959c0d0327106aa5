NAME := verbs
include ../control/preload.mk
