/*
 * A thunk knows nothing of its function's signature, so it leaves the argument registers and the stack
 * as they are. To get control back, it keeps the return address in the thread's record, and the record
 * in a register that the function must preserve. One record is enough: a call that is made from inside
 * another has been admitted already, and is a plain jump.
 *
 * Calls and returns stay paired, for the branch predictor and for shadow stacks, and the unwind
 * information leads through the record, for debuggers and profilers.
 */
#include <stddef.h>

#include "entries.h"

_Static_assert(OPEN == 0 && OUTSIDE == 0 && INSIDE == 1, "the code below tests for these");
_Static_assert(sizeof(struct gate_entry) == 32 && offsetof(struct gate_entry, target) == 0, "and indexes this");
_Static_assert(offsetof(struct thread, place) == 0 && offsetof(struct thread, return_address) == 8 &&
		       offsetof(struct thread, saved_register) == 16 && offsetof(struct thread, entry) == 24 &&
		       offsetof(struct thread, calls) == 32, "and this");

#define QUOTE(text) #text
#define TEXT(value) QUOTE(value)
/* DWARF for: the caller's register `saved` is in memory, at `offset` from register `base`. */
#define KEPT_AT(saved, base, offset) ".cfi_escape 0x10, " #saved ", 2, 0x70 + " #base ", " #offset "\n"

#if defined(__x86_64__)

/* %r11 is the entry, and %r10 the thread. */
#define THUNK "endbr64; lea gate_entries + 32 * .Lindex(%rip), %r11; jmp gate_pass\n"
#define PASS                                                                                      \
	"mov gate_self@gottpoff(%rip), %r10; mov %fs:(%r10), %r10\n"                              \
	"test %r10, %r10; jz 3f\n"                                                                \
	"cmpl $0, (%r10); jne 2f\n"                                                               \
	"movl $1, (%r10)\n"                                                                       \
	"cmpl $0, gate_mode(%rip); jne 3f\n"                                                      \
	"1: mov %r11, 24(%r10); incq 32(%r10); mov %rbx, 16(%r10)\n"                              \
	".cfi_remember_state\n"                                                                   \
	"popq 8(%r10); .cfi_def_cfa_offset 0\n" KEPT_AT(16, 10, 8)                                \
	"mov %r10, %rbx\n" KEPT_AT(16, 3, 8) KEPT_AT(3, 3, 16)                                    \
	"call *(%r11)\n"                                                                          \
	"pushq 8(%rbx); .cfi_def_cfa_offset 8; .cfi_offset 16, -8\n"                              \
	"mov %rbx, %r10; mov 16(%rbx), %rbx; .cfi_restore_state\n"                                \
	"movl $0, (%r10); ret\n"                                                                  \
	"2: mov %r11, 24(%r10); jmp *(%r11)\n"                                                    \
	"3: sub $200, %rsp; .cfi_def_cfa_offset 208\n"                                            \
	".irp n, 0, 1, 2, 3, 4, 5, 6, 7; movups %xmm\\n, 16 * \\n(%rsp); .endr\n"                 \
	".set .Lat, 128\n"                                                                        \
	".irp r, rdi, rsi, rdx, rcx, r8, r9, rax, r11; mov %\\r, .Lat(%rsp); .set .Lat, .Lat + 8; .endr\n" \
	"mov %r11, %rdi; mov 200(%rsp), %rsi; call gate_admit; mov %rax, %r10\n"                  \
	".irp n, 0, 1, 2, 3, 4, 5, 6, 7; movups 16 * \\n(%rsp), %xmm\\n; .endr\n"                 \
	".set .Lat, 128\n"                                                                        \
	".irp r, rdi, rsi, rdx, rcx, r8, r9, rax, r11; mov .Lat(%rsp), %\\r; .set .Lat, .Lat + 8; .endr\n" \
	"add $200, %rsp; .cfi_def_cfa_offset 8\n"                                                 \
	"jmp 1b\n"

#elif defined(__aarch64__)

/* x17 is the entry, and x9 the thread. */
#define THUNK                                                                                     \
	"hint 34; adrp x17, gate_entries + 32 * .Lindex\n"                                        \
	"add x17, x17, :lo12:gate_entries + 32 * .Lindex; b gate_pass\n"
#define ARGUMENTS(move)                                                                           \
	move " x0, x1, [sp]\n" move " x2, x3, [sp, 16]\n" move " x4, x5, [sp, 32]\n"              \
	move " x6, x7, [sp, 48]\n" move " x8, x17, [sp, 64]\n" move " x29, x30, [sp, 80]\n"       \
	move " q0, q1, [sp, 96]\n" move " q2, q3, [sp, 128]\n" move " q4, q5, [sp, 160]\n"        \
	move " q6, q7, [sp, 192]\n"
#define PASS                                                                                      \
	"adrp x10, :gottprel:gate_self; ldr x10, [x10, :gottprel_lo12:gate_self]\n"               \
	"mrs x9, tpidr_el0; ldr x9, [x9, x10]; cbz x9, 3f\n"                                      \
	"ldr w10, [x9]; cbnz w10, 2f\n"                                                           \
	"mov w10, 1; str w10, [x9]\n"                                                             \
	"adrp x10, gate_mode; add x10, x10, :lo12:gate_mode; ldar w10, [x10]; cbnz w10, 3f\n"     \
	"1: ldr x10, [x9, 32]; add x10, x10, 1; stp x17, x10, [x9, 24]; stp x30, x19, [x9, 8]\n"  \
	".cfi_remember_state\n"                                                                   \
	"mov x19, x9\n" KEPT_AT(30, 19, 8) KEPT_AT(19, 19, 16)                                    \
	"ldr x16, [x17]; blr x16\n"                                                               \
	"mov x9, x19; ldp x30, x19, [x9, 8]; .cfi_restore_state\n"                                \
	"stlr wzr, [x9]; ret\n"                                                                   \
	"2: str x17, [x9, 24]; ldr x16, [x17]; br x16\n"                                          \
	"3: sub sp, sp, 224; .cfi_def_cfa_offset 224\n" ARGUMENTS("stp") ".cfi_offset 30, -136\n" \
	"mov x0, x17; mov x1, x30; bl gate_admit; mov x9, x0\n"                                   \
	ARGUMENTS("ldp") "add sp, sp, 224; .cfi_def_cfa_offset 0; .cfi_restore 30\n"              \
	"b 1b\n"

#else
#error "ranksnap runs on x86-64 and AArch64"
#endif

#define FUNCTION(name, code)                                                                      \
	".balign 16; .globl " name "; .hidden " name "; .type " name ", %function\n" name ":\n"   \
	".cfi_startproc\n" code ".cfi_endproc; .size " name ", . - " name "\n"

__asm__(".pushsection .text\n"
	FUNCTION("gate_pass", PASS)
	FUNCTION("gate_thunks",
		 ".set .Lindex, 0\n"
		 ".rept " TEXT(MOST_ENTRIES) "\n" THUNK ".balign " TEXT(THUNK_BYTES) "; .set .Lindex, .Lindex + 1\n.endr\n")
	".popsection");
