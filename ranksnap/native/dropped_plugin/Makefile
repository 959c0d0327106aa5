# Every plugin has a CR_PLUGIN_DESC. Without -Bsymbolic, these hooks would land in that of one that is preloaded.
CFLAGS ?= -O2 -g

ifeq ($(and $(OUT),$(CRIU_SRC)),)
$(error usage: make OUT=<tools folder> CRIU_SRC=<CRIU's source>)
endif

$(OUT)/plugins/ranksnap_dropped.so: plugin.c
	@mkdir -p $(@D)
	$(CC) -std=gnu11 -D_GNU_SOURCE -Wall -Wextra -Werror -fPIC -shared -Wl,-Bsymbolic -idirafter $(CRIU_SRC)/criu/include \
		$(CFLAGS) $(LDFLAGS) -o $@ $<
