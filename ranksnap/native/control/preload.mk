# Builds $(OUT)/preload/libranksnap_$(NAME).so from the *.c of the including folder and those of this
# one. Set NAME, then include this file. Only symbols marked visibility("default") are exported.

CONTROL := $(dir $(lastword $(MAKEFILE_LIST)))
CFLAGS ?= -O2 -g
LIBRARY := $(OUT)/preload/libranksnap_$(NAME).so
OBJECTS := $(patsubst %.c,$(BUILD)/$(NAME)/%.o,$(wildcard *.c) control.c loaded.c)

ifeq ($(and $(OUT),$(BUILD)),)
$(error usage: make OUT=<tools folder> BUILD=<scratch folder>)
endif

vpath %.c $(CONTROL)

# Linked beside its place and then renamed, because a running job may have the old one mapped.
$(LIBRARY): $(OBJECTS)
	@mkdir -p $(@D)
	$(CC) $(CFLAGS) -shared -pthread -Wl,-z,now,-z,nodelete $(LDFLAGS) -o $@.new $^
	mv $@.new $@

$(BUILD)/$(NAME)/%.o: %.c $(wildcard *.h $(CONTROL)*.h)
	@mkdir -p $(@D)
	$(CC) -std=gnu11 -D_GNU_SOURCE -Wall -Wextra -Werror -fPIC -fvisibility=hidden -fno-plt \
		-I$(CONTROL) $(CPPFLAGS) $(CFLAGS) -c -o $@ $<
