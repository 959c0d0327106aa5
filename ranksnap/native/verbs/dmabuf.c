/*
 * A dma-buf is the memory that was at an address when it was made, and a checkpoint puts other memory there. So
 * every region of one, and every descriptor that the job has kept, is given up in the pause. Afterwards the gate
 * exports the same addresses again.
 */
#include <fcntl.h>
#include <unistd.h>

#include "checkpoint.h"

/* The signal of notices that are never sent marks a placeholder. The gate's marks are the next five. */
#define PLACEHOLDER 58

struct parked {
	struct list link;
	int fd;
	struct dmabuf_origin origin;
};

static struct list parked = LIST_INIT(parked);

/* For the visitors of descriptors. */
static struct control_text *claims;
static bool all_parked;

#define FOR_EACH_MISSING(mr)                           \
	FOR_EACH_CONTEXT(context)                      \
		FOR_EACH(struct mr, mr, &context->mrs) \
			if (mr->is_dmabuf && mr->missing)

static bool claim(int fd)
{
	const bool found = dmabuf_find(fd, &(struct dmabuf_origin){ 0 });

	if (found && claims)
		control_printf(claims, "fd %d\n", fd);
	return found;
}

unsigned dmabufs_held(struct control_text *answer)
{
	claims = answer;
	return for_each_descriptor(claim) + !list_empty(&parked);
}

static bool replace(int fd, int with)
{
	return dup3(with, fd, fcntl(fd, F_GETFD) & FD_CLOEXEC ? O_CLOEXEC : 0) == fd;
}

static bool park(int fd)
{
	struct dmabuf_origin origin;
	struct parked *entry;
	int placeholder;

	if (!dmabuf_find(fd, &origin))
		return false;
	entry = malloc(sizeof(*entry));
	placeholder = open("/dev/null", O_RDONLY | O_CLOEXEC);
	if (entry && !fcntl(placeholder, F_SETSIG, PLACEHOLDER) && replace(fd, placeholder)) {
		*entry = (struct parked){ .fd = fd, .origin = origin };
		list_append(&parked, &entry->link);
	} else {
		all_parked = false;
		free(entry);
	}
	close(placeholder);
	return true;
}

bool dmabufs_park(bool *any, struct control_text *why)
{
	all_parked = true;
	*any |= for_each_descriptor(park) > 0;
	if (!all_parked)
		control_printf(why, "cannot set a dma-buf aside: it may have too many open files");
	return all_parked;
}

static const struct dmabuf_origin *first_missing(void)
{
	FOR_EACH(struct parked, entry, &parked)
		return &entry->origin;
	FOR_EACH_MISSING(mr)
		return &mr->origin;
	return NULL;
}

bool dmabufs_are_missing(void)
{
	return first_missing();
}

/* All that shared a dma-buf share the new one, since each takes room among the GPU's bus addresses. */
static bool hand_out(uint64_t serial, int fd, struct control_text *why)
{
	FOR_EACH_MISSING(mr)
		if (mr->origin.serial == serial) {
			int error;

			mr->dmabuf = fd;
			error = fd < 0 ? 0 : mr_realize(mr);
			if (error) {
				control_printf(why, "cannot register GPU memory as a dma-buf on %s: %s", name_of(context),
					       strerror(error));
				return false;
			}
			mr->missing = false;
		}
	FOR_EACH(struct parked, entry, &parked)
		if (entry->origin.serial == serial) {
			if (fd >= 0 && fcntl(entry->fd, F_GETSIG) == PLACEHOLDER && !replace(entry->fd, fd)) {
				control_printf(why, "cannot put a dma-buf back: %s", strerror(errno));
				return false;
			}
			list_remove(&entry->link);
			free(entry);
		}
	return true;
}

bool dmabufs_restore(struct control_text *why)
{
	for (const struct dmabuf_origin *origin; (origin = first_missing());) {
		int fd;
		const int status = ranksnap_gate_export_dmabuf(origin, &fd);
		bool done;

		if (status && status != DMABUF_FREED) {
			control_printf(why, "cannot export GPU memory as a dma-buf: CUDA error %d", status);
			return false;
		}
		done = hand_out(origin->serial, status ? -1 : fd, why);
		if (!status)
			close(fd);
		if (!done)
			return false;
	}
	return true;
}

void dmabufs_disown(void)
{
	list_init(&parked);
}
