#include "loaded.h"

#include <link.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

struct library {
	const char *soname; /* of the one wanted; NULL for this library */
	Elf64_Addr base, read_only_start, read_only_end;
	const Elf64_Dyn *dynamic;
};

static Elf64_Xword value_of(const struct library *library, Elf64_Sxword tag)
{
	for (const Elf64_Dyn *entry = library->dynamic; entry->d_tag != DT_NULL; entry++)
		if (entry->d_tag == tag)
			return entry->d_un.d_val;
	return 0;
}

/* The loader relocates these addresses in place, unless the section is read-only. */
static const void *table_of(const struct library *library, Elf64_Sxword tag)
{
	Elf64_Addr address = value_of(library, tag);

	return (const void *)(address && address < library->base ? library->base + address : address);
}

static bool same(const char *a, const char *b)
{
	while (*a && *a == *b)
		a++, b++;
	return *a == *b;
}

static bool is_named(const struct library *library)
{
	const char *strings = table_of(library, DT_STRTAB);

	return strings && same(strings + value_of(library, DT_SONAME), library->soname);
}

static int consider(struct dl_phdr_info *info, size_t size, void *wanted)
{
	struct library *library = wanted;

	(void)size;
	*library = (struct library){ .soname = library->soname, .base = info->dlpi_addr };
	for (const Elf64_Phdr *header = info->dlpi_phdr; header < info->dlpi_phdr + info->dlpi_phnum; header++) {
		if (header->p_type == PT_DYNAMIC)
			library->dynamic = (const Elf64_Dyn *)(library->base + header->p_vaddr);
		if (header->p_type == PT_GNU_RELRO) {
			library->read_only_start = library->base + header->p_vaddr;
			library->read_only_end = library->read_only_start + header->p_memsz;
		}
	}
	if (!library->dynamic || !library->soname)
		return library->dynamic == _DYNAMIC;
	return is_named(library);
}

static void *function_in(const struct library *library, const char *name)
{
	const uint32_t *header, *buckets, *chains;
	const Elf64_Sym *symbols;
	const char *strings;
	uint32_t hash = 5381;

	if (!(header = table_of(library, DT_GNU_HASH)))
		return NULL;
	symbols = table_of(library, DT_SYMTAB);
	strings = table_of(library, DT_STRTAB);
	/* The header counts the buckets, the symbols that are not hashed, and the words of a filter. */
	buckets = header + 4 + 2 * header[2];
	chains = buckets + header[0];
	for (const char *letter = name; *letter; letter++)
		hash = hash * 33 + (unsigned char)*letter;
	for (uint32_t i = buckets[hash % header[0]]; i; i = chains[i - header[1]] & 1 ? 0 : i + 1)
		if (ELF64_ST_TYPE(symbols[i].st_info) == STT_FUNC && symbols[i].st_shndx != SHN_UNDEF &&
		    same(strings + symbols[i].st_name, name))
			return (void *)(library->base + symbols[i].st_value);
	return NULL;
}

void *loaded_function(const char *soname, const char *name)
{
	struct library library = { .soname = soname };

	return dl_iterate_phdr(consider, &library) ? function_in(&library, name) : NULL;
}

/* The list needs no lock this far: what was loaded with the program, up to libc, never changes. */
void *libc_function(const char *name)
{
	for (const struct link_map *map = _r_debug.r_map; map; map = map->l_next) {
		const struct library library = { .soname = "libc.so.6", .base = map->l_addr, .dynamic = map->l_ld };

		if (library.dynamic && is_named(&library))
			return function_in(&library, name);
	}
	return NULL;
}

void *own_function(const char *name)
{
	return loaded_function(NULL, name);
}

static void overwrite(const struct library *library, Elf64_Addr slot, void *function)
{
	const Elf64_Addr size = getpagesize(), page = slot & -size;
	const bool guarded = page >= (library->read_only_start & -size) && page < (library->read_only_end & -size);

	if (*(void **)slot == function || (guarded && mprotect((void *)page, size, PROT_READ | PROT_WRITE)))
		return;
	*(void **)slot = function;
	if (guarded)
		mprotect((void *)page, size, PROT_READ);
}

bool redirect_import(const char *soname, const char *name, void *function)
{
	static const Elf64_Sxword tables[][2] = { { DT_JMPREL, DT_PLTRELSZ }, { DT_RELA, DT_RELASZ } };
	struct library library = { .soname = soname };
	const Elf64_Sym *symbols;
	const char *strings;

	if (!dl_iterate_phdr(consider, &library))
		return false;
	symbols = table_of(&library, DT_SYMTAB);
	strings = table_of(&library, DT_STRTAB);
	for (int t = 0; t < 2; t++) {
		const Elf64_Rela *relocations = table_of(&library, tables[t][0]);

		for (size_t i = 0; i < value_of(&library, tables[t][1]) / sizeof(*relocations); i++)
			if (!strcmp(strings + symbols[ELF64_R_SYM(relocations[i].r_info)].st_name, name))
				overwrite(&library, library.base + relocations[i].r_offset, function);
	}
	return true;
}
