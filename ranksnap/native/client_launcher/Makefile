CFLAGS ?= -O2

ifeq ($(OUT),)
$(error usage: make OUT=<tools folder>)
endif

$(OUT)/bin/client-launcher: launcher.c
	@mkdir -p $(@D)
	$(CC) -std=gnu11 -D_GNU_SOURCE -Wall -Wextra -Werror -static -s $(CFLAGS) $(LDFLAGS) -o $@ $<
