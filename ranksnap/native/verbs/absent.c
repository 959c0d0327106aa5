/*
 * Exports that would give the application something that cannot be made again after a restore.
 * They fail as on a device that lacks the feature, so that callers fall back. Some are newer than
 * the header that this is built with, so all are declared here, by the registers that they use.
 */
#include "context.h"
#include "loaded.h"

typedef intptr_t any_function(void *, void *, void *, void *, void *, void *);

static intptr_t refuse_or_pass_on(bool refuse, intptr_t failure, const char *name, void *const *arguments)
{
	any_function *real = refuse || !real_verbs() ? NULL : real_symbol(real_verbs(), name);

	if (real)
		return real(arguments[0], arguments[1], arguments[2], arguments[3], arguments[4], arguments[5]);
	errno = EOPNOTSUPP;
	return failure;
}

#define ABSENT(name, refuse, failure)                                                               \
	any_function absent_##name __asm__(#name);                                                  \
	intptr_t absent_##name(void *first, void *b, void *c, void *d, void *e, void *f)            \
	{                                                                                           \
		return refuse_or_pass_on(refuse, failure, #name, (void *[]){ first, b, c, d, e, f }); \
	}

/* Every verbs object begins with a pointer to its context. */
#define OUR_CONTEXT ours(first)
#define OUR_OBJECT ours(*(struct ibv_context **)first)

/* Objects shared with another process. */
ABSENT(ibv_import_device, control_folder(), 0)
ABSENT(ibv_import_pd, OUR_CONTEXT, 0)
ABSENT(ibv_import_dm, OUR_CONTEXT, 0)
ABSENT(ibv_import_mr, OUR_OBJECT, 0)
ABSENT(ibv_unimport_pd, OUR_OBJECT, 0)
ABSENT(ibv_unimport_mr, OUR_OBJECT, 0)

ABSENT(ibv_alloc_dmah, OUR_CONTEXT, 0)
ABSENT(ibv_reg_mr_ex, OUR_OBJECT, 0)
ABSENT(ibv_alloc_buf, OUR_OBJECT, 0)
ABSENT(ibv_reg_buf_mr, OUR_OBJECT, 0)
ABSENT(_ibv_query_comp_cntr_caps, OUR_CONTEXT, EOPNOTSUPP)
ABSENT(ibv_create_comp_cntr, OUR_CONTEXT, 0)
ABSENT(ibv_qp_attach_comp_cntr, OUR_OBJECT, EOPNOTSUPP)

/* gdrcopy maps GPU memory for the processor, and after a checkpoint that mapping would reach nothing. */
void *gdr_open(void)
{
	void *(*real)(void) = control_folder() ? NULL : loaded_function("libgdrapi.so.2", "gdr_open");

	return real ? real() : fail(ENODEV);
}
