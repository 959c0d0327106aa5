PRELOAD := abstract
EXPORTS := bind connect sendto sendmsg
include ../library.mk
