# The BPF programs, and beside them the libbpf that loads them. glibc stays the node's own.

ifeq ($(OUT),)
$(error usage: make OUT=<tools folder>)
endif

LIBBPF := $(shell $(CC) -print-file-name=libbpf.so.1)

all: $(patsubst %.c,$(OUT)/bpf/%.o,$(wildcard *.c)) $(OUT)/bpf/libbpf.so.1

$(OUT)/bpf/%.o: %.c $(wildcard *.h)
	@mkdir -p $(@D)
	clang -target bpf -std=gnu11 -O2 -g -Wall -Wextra -Werror -idirafter /usr/include/$(shell $(CC) -print-multiarch) \
		-fdebug-prefix-map=$(CURDIR)=. -c -o $@ $<

$(OUT)/bpf/libbpf.so.1: $(LIBBPF)
	@mkdir -p $(@D)
	for library in $< $$(ldd $< | awk '$$3 ~ /^\// && $$1 !~ /^libc\.so/ { print $$3 }'); do \
		cp $$library $(@D) && patchelf --set-rpath '$$ORIGIN' $(@D)/$${library##*/} || exit; \
	done
