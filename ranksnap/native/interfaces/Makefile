PRELOAD := interfaces
EXPORTS := getifaddrs ioctl
include ../library.mk
