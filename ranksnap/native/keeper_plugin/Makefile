CFLAGS ?= -O2 -g

ifeq ($(and $(OUT),$(CRIU_SRC)),)
$(error usage: make OUT=<tools folder> CRIU_SRC=<CRIU's source>)
endif

$(OUT)/plugins/ranksnap_keeper.so: container.c limits.c
	@mkdir -p $(@D)
	$(CC) -std=gnu11 -D_GNU_SOURCE -Wall -Wextra -Werror -fPIC -shared -idirafter $(CRIU_SRC)/criu/include \
		$(CFLAGS) $(LDFLAGS) -o $@ $^
