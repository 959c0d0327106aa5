#include "loaded.h"

#include <dlfcn.h>
#include <link.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

struct library {
	Elf64_Addr base;
	const Elf64_Dyn *dynamic;
	const Elf64_Phdr *headers, *headers_end;
};

static Elf64_Xword value_of(const struct library *library, Elf64_Sxword tag)
{
	for (const Elf64_Dyn *entry = library->dynamic; entry && entry->d_tag != DT_NULL; entry++)
		if (entry->d_tag == tag)
			return entry->d_un.d_val;
	return 0;
}

/* The loader relocates these addresses in place, unless the section is read-only. */
static void *table_of(const struct library *library, Elf64_Sxword tag)
{
	Elf64_Addr address = value_of(library, tag);

	return (void *)(address && address < library->base ? library->base + address : address);
}

static bool same(const char *a, const char *b)
{
	while (*a && *a == *b)
		a++, b++;
	return *a == *b;
}

static bool is_named(const struct library *library, const void *soname)
{
	const char *strings = table_of(library, DT_STRTAB);

	return strings && same(strings + value_of(library, DT_SONAME), soname);
}

static const Elf64_Phdr *segment_at(const struct library *library, Elf64_Word type, const void *address)
{
	for (const Elf64_Phdr *header = library->headers; header < library->headers_end; header++)
		if (header->p_type == type && (Elf64_Addr)address - library->base - header->p_vaddr < header->p_memsz)
			return header;
	return NULL;
}

static bool holds(const struct library *library, const void *address)
{
	return segment_at(library, PT_LOAD, address);
}

static struct library describe(const struct dl_phdr_info *info)
{
	struct library library = { info->dlpi_addr, NULL, info->dlpi_phdr, info->dlpi_phdr + info->dlpi_phnum };

	for (const Elf64_Phdr *header = library.headers; header < library.headers_end; header++)
		if (header->p_type == PT_DYNAMIC)
			library.dynamic = (const Elf64_Dyn *)(library.base + header->p_vaddr);
	return library;
}

struct search {
	bool (*matches)(const struct library *, const void *);
	const void *key;
	struct library *found;
};

static int consider(struct dl_phdr_info *info, size_t size, void *argument)
{
	const struct search *search = argument;

	(void)size;
	*search->found = describe(info);
	return search->matches(search->found, search->key);
}

static bool find(struct library *found, bool (*matches)(const struct library *, const void *), const void *key)
{
	return dl_iterate_phdr(consider, &(struct search){ matches, key, found });
}

/* The index of the symbols that a library defines: each bucket starts a run, whose last hash is odd. */
struct hash_table {
	uint32_t bucket_count;
	const uint32_t *buckets, *hashes;
};

static bool read_hash_table(const struct library *library, struct hash_table *table)
{
	/* The header counts the buckets, the symbols that are not hashed, and the words of a filter. */
	const uint32_t *header = table_of(library, DT_GNU_HASH);

	if (!header)
		return false;
	table->bucket_count = header[0];
	table->buckets = header + 4 + 2 * header[2];
	table->hashes = table->buckets + header[0] - header[1];
	return true;
}

#define FOR_EACH_IN_BUCKET(i, table, bucket) \
	for (uint32_t i = (table).buckets[bucket]; i; i = (table).hashes[i] & 1 ? 0 : i + 1)

static bool is_function(const Elf64_Sym *symbol)
{
	return ELF64_ST_TYPE(symbol->st_info) == STT_FUNC && symbol->st_shndx != SHN_UNDEF;
}

static void *function_in(const struct library *library, const char *name)
{
	const Elf64_Sym *symbols = table_of(library, DT_SYMTAB);
	const char *strings = table_of(library, DT_STRTAB);
	struct hash_table table;
	uint32_t hash = 5381;

	if (!read_hash_table(library, &table))
		return NULL;
	for (const char *letter = name; *letter; letter++)
		hash = hash * 33 + (unsigned char)*letter;
	FOR_EACH_IN_BUCKET(i, table, hash % table.bucket_count)
		if (is_function(&symbols[i]) && same(strings + symbols[i].st_name, name))
			return (void *)(library->base + symbols[i].st_value);
	return NULL;
}

void *loaded_function(const char *soname, const char *name)
{
	struct library library;

	return find(&library, is_named, soname) ? function_in(&library, name) : NULL;
}

static struct library mapped(const struct link_map *map)
{
	return (struct library){ .base = map->l_addr, .dynamic = map->l_ld };
}

/* The list needs no lock this far: what was loaded with the program, up to libc, never changes. */
void *libc_function(const char *name)
{
	for (const struct link_map *map = _r_debug.r_map; map; map = map->l_next) {
		const struct library library = mapped(map);

		if (is_named(&library, "libc.so.6"))
			return function_in(&library, name);
	}
	return NULL;
}

void *next_function(_Atomic(void *) *cache, const char *name)
{
	if (!*cache) {
		void *(*libc_dlsym)(void *, const char *) = libc_function("dlsym");

		*cache = libc_dlsym(RTLD_NEXT, name);
	}
	return *cache;
}

void *own_function(const char *name)
{
	struct library library;

	return find(&library, holds, _DYNAMIC) ? function_in(&library, name) : NULL;
}

bool is_in_library(const void *address, const char *soname)
{
	struct dl_find_object object;
	struct library library;

	if (_dl_find_object((void *)address, &object))
		return false;
	library = mapped(object.dlfo_link_map);
	return is_named(&library, soname);
}

/* An executable segment may hold constants too, as on Arm. The unwinder's sorted index spans only functions. */
bool is_code(const void *address)
{
	static const unsigned char usual_encodings[4] = { 1, 0x1b, 0x03, 0x3b };
	const struct {
		unsigned char encodings[4];
		int32_t frames;
		uint32_t count;
		struct {
			int32_t start, frame;
		} functions[];
	} *index;
	struct dl_find_object object;
	intptr_t offset;

	if (_dl_find_object((void *)address, &object) || !(index = object.dlfo_eh_frame) ||
	    memcmp(index->encodings, usual_encodings, sizeof(usual_encodings)) || !index->count)
		return false;
	offset = (intptr_t)address - (intptr_t)index;
	return index->functions[0].start <= offset && offset <= index->functions[index->count - 1].start;
}

static bool store(const struct library *library, void *place, Elf64_Addr value)
{
	const Elf64_Addr size = getpagesize();
	char *page = (char *)((Elf64_Addr)place & -size);
	const Elf64_Word flags = segment_at(library, PT_LOAD, place)->p_flags;
	/* The loader has protected each page whose last byte is in this segment. */
	const bool guarded = !(flags & PF_W) || segment_at(library, PT_GNU_RELRO, page + size - 1);
	const int protection = PROT_READ | (flags & PF_X ? PROT_EXEC : 0);

	if (*(Elf64_Addr *)place == value)
		return true;
	if (guarded && mprotect(page, size, protection | PROT_WRITE))
		return false;
	__atomic_store_n((Elf64_Addr *)place, value, __ATOMIC_RELEASE);
	if (guarded)
		mprotect(page, size, protection);
	return true;
}

bool overwrite_pointer(void **place, void *value)
{
	struct library library;

	return find(&library, holds, place) && store(&library, place, (Elf64_Addr)value);
}

/* Stores what `choose` returns in each place where the library keeps the address of an imported symbol. */
static bool rebind(const struct library *library, void *(*choose)(const char *, void *, void *), void *argument)
{
	static const Elf64_Sxword tables[][2] = { { DT_JMPREL, DT_PLTRELSZ }, { DT_RELA, DT_RELASZ } };
	const Elf64_Sym *symbols = table_of(library, DT_SYMTAB);
	const char *strings = table_of(library, DT_STRTAB);
	bool written = true;

	for (int t = 0; t < 2; t++) {
		const Elf64_Rela *first = table_of(library, tables[t][0]);
		const size_t count = value_of(library, tables[t][1]) / sizeof(*first);

		for (size_t i = 0; i < count; i++) {
			const Elf64_Sym *symbol = &symbols[ELF64_R_SYM(first[i].r_info)];
			void **place = (void **)(library->base + first[i].r_offset);

			if (symbol->st_name && (Elf64_Addr)place % sizeof(*place) == 0) {
				void *bound = *place, *chosen = choose(strings + symbol->st_name, bound, argument);

				written &= chosen == bound || store(library, place, (Elf64_Addr)chosen);
			}
		}
	}
	return written;
}

struct swap {
	const char *name;
	void *function, *previous;
};

static void *choose_by_name(const char *name, void *bound, void *argument)
{
	struct swap *swap = argument;

	if (!same(name, swap->name))
		return bound;
	swap->previous = bound;
	return swap->function;
}

void *swap_import(const char *soname, const char *name, void *function)
{
	struct swap swap = { name, function, NULL };
	struct library library;

	return find(&library, is_named, soname) && rebind(&library, choose_by_name, &swap) ? swap.previous : NULL;
}

struct sweep {
	void *(*choose)(const char *name);
	struct library own, user;
};

/* In a program that has taken a function's address, our own call of it leads through the program's place for it. */
static bool has_address_of(const struct library *library, const char *name)
{
	const Elf64_Sym *symbols = table_of(library, DT_SYMTAB);
	const char *strings = table_of(library, DT_STRTAB);
	const Elf64_Rela *first = table_of(library, DT_JMPREL);

	for (size_t i = 0; i < value_of(library, DT_PLTRELSZ) / sizeof(*first); i++) {
		const Elf64_Sym *symbol = &symbols[ELF64_R_SYM(first[i].r_info)];

		if (symbol->st_value && same(strings + symbol->st_name, name))
			return true;
	}
	return false;
}

static void *choose_unless_ours(const char *name, void *bound, void *argument)
{
	const struct sweep *sweep = argument;
	void *chosen = sweep->choose(name);

	return chosen && !holds(&sweep->own, bound) && !has_address_of(&sweep->user, name) ? chosen : bound;
}

/* An object that another thread is loading is listed before it is relocated, and can be found only after. */
static int sweep_user(struct dl_phdr_info *info, size_t size, void *argument)
{
	struct sweep *sweep = argument;
	struct dl_find_object object;

	(void)size;
	sweep->user = describe(info);
	if (sweep->user.dynamic != sweep->own.dynamic && !_dl_find_object((void *)sweep->user.dynamic, &object))
		rebind(&sweep->user, choose_unless_ours, sweep);
	return 0;
}

void swap_imports_everywhere(void *(*choose)(const char *name))
{
	struct sweep sweep = { .choose = choose };

	if (find(&sweep.own, holds, _DYNAMIC))
		dl_iterate_phdr(sweep_user, &sweep);
}

struct replacement {
	struct library library;
	void *(*replace)(const char *, void *);
	bool written;
};

static void *choose_replacement(const char *name, void *bound, void *argument)
{
	const struct replacement *replacement = argument;
	const Elf64_Phdr *segment = segment_at(&replacement->library, PT_LOAD, bound);

	return segment && segment->p_flags & PF_X && function_in(&replacement->library, name) ?
		       replacement->replace(name, bound) : bound;
}

static int rebind_user(struct dl_phdr_info *info, size_t size, void *argument)
{
	struct replacement *replacement = argument;
	const struct library user = describe(info);

	(void)size;
	if (user.dynamic != replacement->library.dynamic)
		replacement->written &= rebind(&user, choose_replacement, replacement);
	return 0;
}

bool replace_exports(const void *address, void *(*replace)(const char *name, void *function))
{
	struct replacement replacement = { .replace = replace, .written = true };
	const struct library *library = &replacement.library;
	struct hash_table table;
	const char *strings;
	Elf64_Sym *symbols;

	if (!find(&replacement.library, holds, address) || !read_hash_table(library, &table))
		return false;
	symbols = table_of(library, DT_SYMTAB);
	strings = table_of(library, DT_STRTAB);
	for (uint32_t bucket = 0; bucket < table.bucket_count; bucket++)
		FOR_EACH_IN_BUCKET(i, table, bucket) {
			Elf64_Sym *symbol = &symbols[i];
			void *function = (void *)(library->base + symbol->st_value);

			if (is_function(symbol)) {
				function = replace(strings + symbol->st_name, function);
				replacement.written &= store(library, &symbol->st_value, (Elf64_Addr)function - library->base);
			}
		}
	dl_iterate_phdr(rebind_user, &replacement);
	return replacement.written;
}
