PLUGIN := keeper
EXPORTS := CR_PLUGIN_DESC execlp execvp openat64 syscall
include ../library.mk
