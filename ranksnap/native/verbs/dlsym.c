/*
 * A look-up on a library's handle skips preloaded libraries, and that is how NCCL finds verbs. So
 * dlsym and dlvsym are interposed, to give out this library's functions in place of libibverbs'.
 */
#include <dlfcn.h>
#include <string.h>

#include "loaded.h"
#include "real.h"

typedef void *dlsym_function(void *, const char *);
typedef void *dlvsym_function(void *, const char *, const char *);

static dlsym_function *next_dlsym(void)
{
	static _Atomic(void *) cache;

	return next_function(&cache, "dlsym");
}

static dlvsym_function *next_dlvsym(void)
{
	static _Atomic(void *) cache;

	return next_function(&cache, "dlvsym");
}

void *real_symbol(void *library, const char *name)
{
	return next_dlsym()(library, name);
}

static bool is_wrapped(const char *name)
{
	return name && (!strncmp(name + (*name == '_'), "ibv_", 4) || !strcmp(name, "gdr_open")) && own_function(name);
}

static void *wrapping_dlsym(void *library, const char *name)
{
	return next_dlsym()(library, name) ? own_function(name) : NULL;
}

static void *wrapping_dlvsym(void *library, const char *name, const char *version)
{
	return next_dlvsym()(library, name, version) ? own_function(name) : NULL;
}

/* Frameworks find NCCL in the same way, and one interposer serves both libraries. */
extern void *ranksnap_collectives_wrap(const char *name, void *found) __attribute__((weak));

static void *collectives_dlsym(void *library, const char *name)
{
	return ranksnap_collectives_wrap(name, next_dlsym()(library, name));
}

__attribute__((used)) static void *route_dlsym(void *library, const char *name)
{
	if (library == RTLD_DEFAULT || library == RTLD_NEXT || !name)
		return next_dlsym();
	if (ranksnap_collectives_wrap && !strncmp(name, "nccl", 4))
		return collectives_dlsym;
	return is_wrapped(name) ? wrapping_dlsym : next_dlsym();
}

__attribute__((used)) static void *route_dlvsym(void *library, const char *name)
{
	return library != RTLD_NEXT && is_wrapped(name) ? wrapping_dlvsym : next_dlvsym();
}

/*
 * The loader finds the scope of RTLD_NEXT and RTLD_DEFAULT from its return address, so the next
 * function must be jumped to and not called, which C cannot promise.
 */
#if defined(__x86_64__)
#define ROUTE(name)                                            \
	"endbr64; push %rdi; push %rsi; push %rdx\n"           \
	"call route_" name "\n"                                \
	"pop %rdx; pop %rsi; pop %rdi; jmp *%rax\n"
#elif defined(__aarch64__)
#define ROUTE(name)                                                    \
	"hint 34; stp x0, x1, [sp, -32]!; stp x2, x30, [sp, 16]\n"     \
	"bl route_" name "; mov x16, x0\n"                             \
	"ldp x2, x30, [sp, 16]; ldp x0, x1, [sp], 32; br x16\n"
#else
#error "ranksnap runs on x86-64 and AArch64"
#endif

#define TRAMPOLINE(name)                                                                              \
	__asm__(".pushsection .text; .balign 16; .globl " name "; .type " name ", %function\n" name ":\n" \
		ROUTE(name) ".size " name ", . - " name "; .popsection")

TRAMPOLINE("dlsym");
TRAMPOLINE("dlvsym");
