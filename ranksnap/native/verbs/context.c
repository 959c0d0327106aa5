/* The ways in: the list of devices, and the life of a context. */
#include "cm.h"
#include "events.h"
#include "memory.h"
#include "qp.h"
#include "sysfs.h"

static struct list opened = LIST_INIT(opened);

const struct list *contexts(void)
{
	return &opened;
}

struct ibv_device **ibv_get_device_list(int *count)
{
	if (count)
		*count = 0;
	if (!real_verbs())
		return fail(ENOSYS);
	if (!control_folder())
		return REAL(ibv_get_device_list)(count);
	GATE();
	cm_install();
	sysfs_install();
	return devices_list(count);
}

void ibv_free_device_list(struct ibv_device **list)
{
	if (control_folder())
		free(list);
	else
		REAL(ibv_free_device_list)(list);
}

void context_find_adapter(struct context *context)
{
	const struct alias *alias = device_alias(context->device);

	context->adapter = alias ? ids_adapter(alias->adapter) : &unlisted_adapter;
}

int context_realize(struct context *context)
{
	struct ibv_device_attr attr;
	struct ibv_context *real;
	int error;

	if (context->real)
		return 0;
	if (!context->device->real)
		return ENODEV;
	real = REAL(ibv_open_device)(context->device->real);
	if (!real)
		return errno;
	error = REAL(ibv_query_device)(real, &attr) ?: mailbox_attach(&context->async, real->async_fd);
	if (error) {
		REAL(ibv_close_device)(real);
		return error;
	}
	context->real = real;
	context->max_cqe = attr.max_cqe;
	return 0;
}

/* An operation that is left NULL makes the inline verbs fail with EOPNOTSUPP. */
static void install_operations(struct verbs_context *pub)
{
	pub->sz = sizeof(*pub);
	pub->advise_mr = advise_mr;
	pub->modify_cq = modify_cq;
	pub->create_cq_ex = create_cq_ex;
	pub->create_qp_ex = create_qp_ex;
	pub->context.abi_compat = __VERBS_ABI_IS_EXTENDED;
	pub->context.ops._compat_alloc_pd = (void *)device_mark;
	pub->context.ops.poll_cq = poll_cq;
	pub->context.ops.req_notify_cq = req_notify_cq;
	pub->context.ops.post_send = post_send;
	pub->context.ops.post_recv = post_recv;
	pub->context.ops.post_srq_recv = post_srq_recv;
	queries_install(pub);
}

struct ibv_context *ibv_open_device(struct ibv_device *pub)
{
	struct context *context;
	int error;

	if (!to_device(pub))
		return REAL(ibv_open_device)(pub);
	GATE();
	context = calloc(1, sizeof(*context));
	if (!context)
		return NULL;
	context->device = to_device(pub);
	/* A forked child's list is as old as its parent's, and the job may have moved since. */
	error = mailbox_open(&context->async) ?: (aliases() ? devices_refresh() : 0) ?: context_realize(context);
	if (error) {
		mailbox_close(&context->async);
		return discard(context, error);
	}
	install_operations(&context->pub);
	context->pub.context.device = pub;
	context->pub.context.cmd_fd = context->async.fd; /* valid, and takes no command */
	context->pub.context.async_fd = context->async.fd;
	context->pub.context.num_comp_vectors = context->real->num_comp_vectors;
	pthread_mutex_init(&context->pub.context.mutex, NULL);
	context_find_adapter(context);
	list_init(&context->pds);
	list_init(&context->mrs);
	list_init(&context->channels);
	list_init(&context->cqs);
	list_init(&context->srqs);
	list_init(&context->qps);
	list_init(&context->ahs);
	list_append(&opened, &context->link);
	return &context->pub.context;
}

static bool has_objects(const struct context *context)
{
	return !list_empty(&context->pds) || !list_empty(&context->channels) || !list_empty(&context->cqs);
}

int ibv_close_device(struct ibv_context *pub)
{
	struct context *context = to_context(pub);
	int result;

	if (!ours(pub))
		return REAL(ibv_close_device)(pub);
	GATE();
	/* A channel that outlived its context could no longer be accounted for at a checkpoint. */
	FOR_EACH(struct channel, channel, &context->channels) {
		mailbox_detach(&channel->events);
		disown_descriptor(channel->real->fd);
	}
	mailbox_detach(&context->async);
	mailbox_close(&context->async);
	result = REAL(ibv_close_device)(context->real);
	list_remove(&context->link);
	if (!has_objects(context)) {
		map_clear(&context->host_regions);
		free(context);
	}
	return result;
}

void contexts_disown(void)
{
	FOR_EACH_CONTEXT(context) {
		if (context->real)
			disown_descriptor(context->real->cmd_fd);
		mailbox_disown(&context->async);
		FOR_EACH(struct channel, channel, &context->channels)
			mailbox_disown(&channel->events);
		list_remove(&context->link);
	}
}
