#include "imports.h"

#include <dlfcn.h>
#include <link.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#if defined(__x86_64__)
#define IS_IMPORT(type) ((type) == R_X86_64_JUMP_SLOT || (type) == R_X86_64_GLOB_DAT)
#elif defined(__aarch64__)
#define IS_IMPORT(type) ((type) == R_AARCH64_JUMP_SLOT || (type) == R_AARCH64_GLOB_DAT)
#else
#define IS_IMPORT(type) false
#endif

struct redirection {
	const char *name;
	void *function, *previous;
};

static bool is_libcuda(const char *path)
{
	return !strncmp(basename(path), "libcuda.so", strlen("libcuda.so"));
}

bool is_in_libcuda(void *address)
{
	struct dl_find_object object; /* takes no lock, unlike dladdr */

	return !_dl_find_object(address, &object) && is_libcuda(object.dlfo_link_map->l_name);
}

static const ElfW(Phdr) *segment(const struct dl_phdr_info *object, uint32_t type)
{
	for (int i = 0; i < object->dlpi_phnum; i++)
		if (object->dlpi_phdr[i].p_type == type)
			return &object->dlpi_phdr[i];
	return NULL;
}

/* The loader has already turned the addresses among these into absolute ones. */
static uintptr_t dynamic(const struct dl_phdr_info *object, int64_t tag)
{
	const ElfW(Dyn) *entry = (void *)(object->dlpi_addr + segment(object, PT_DYNAMIC)->p_vaddr);

	while (entry->d_tag != DT_NULL && entry->d_tag != tag)
		entry++;
	return entry->d_tag == tag ? entry->d_un.d_val : 0;
}

static void rewrite(const struct dl_phdr_info *object, void **slot, struct redirection *redirection)
{
	const ElfW(Phdr) *relro = segment(object, PT_GNU_RELRO);
	const uintptr_t mask = -(uintptr_t)getpagesize(), page = (uintptr_t)slot & mask;
	const uintptr_t start = relro ? object->dlpi_addr + relro->p_vaddr : 0;
	const bool read_only = relro && page >= (start & mask) && page < ((start + relro->p_memsz) & mask);

	if (read_only && mprotect((void *)page, -mask, PROT_READ | PROT_WRITE))
		return;
	redirection->previous = __atomic_exchange_n(slot, redirection->function, __ATOMIC_SEQ_CST);
	if (read_only)
		mprotect((void *)page, -mask, PROT_READ);
}

static void scan(const struct dl_phdr_info *object, int64_t table, int64_t size, struct redirection *redirection)
{
	const ElfW(Rela) *relocations = (void *)dynamic(object, table);
	const ElfW(Sym) *symbols = (void *)dynamic(object, DT_SYMTAB);
	const char *names = (void *)dynamic(object, DT_STRTAB);
	const size_t count = dynamic(object, size) / sizeof(*relocations);

	for (const ElfW(Rela) *r = relocations; r < relocations + count; r++)
		if (IS_IMPORT(ELF64_R_TYPE(r->r_info)) &&
		    !strcmp(names + symbols[ELF64_R_SYM(r->r_info)].st_name, redirection->name))
			rewrite(object, (void **)(object->dlpi_addr + r->r_offset), redirection);
}

static int visit(struct dl_phdr_info *object, size_t size, void *redirection)
{
	(void)size;
	if (!is_libcuda(object->dlpi_name) || dynamic(object, DT_SYMTAB) < object->dlpi_addr)
		return 0;
	scan(object, DT_RELA, DT_RELASZ, redirection);
	scan(object, DT_JMPREL, DT_PLTRELSZ, redirection);
	return 1;
}

void *redirect_import(const char *name, void *function)
{
	struct redirection redirection = { .name = name, .function = function };

	dl_iterate_phdr(visit, &redirection);
	return redirection.previous;
}
