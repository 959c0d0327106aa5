/*
 * Lets CRIU dump processes that hold RDMA and GPU device files, and restores inert placeholders.
 *
 * The dump only reads, so a job that goes on running loses no connection. After a restore the verbs
 * library replaces the placeholders of RDMA devices. Those of GPU devices stay: a process that had a
 * CUDA context has closed its own before the dump, so they are a forked child's or gdrcopy's.
 */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <criu-plugin.h>

/* The ids of the descriptors that this plugin claimed, as native 32-bit integers. */
#define IMAGE "ranksnap-uverbs-1.img"

CR_PLUGIN_REGISTER_DUMMY("ranksnap_uverbs")

/* CRIU writes paths with a leading "/", "./" or neither. */
static bool claims_path(const char *path)
{
	static const char *const prefixes[] = {
		"dev/infiniband/", "anon_inode:[infinibandevent]", "dev/gdrdrv", "dev/nvidia",
	};

	path += strspn(path, "./");
	for (size_t i = 0; i < sizeof(prefixes) / sizeof(*prefixes); i++)
		if (!strncmp(path, prefixes[i], strlen(prefixes[i])))
			return true;
	return false;
}

static bool claims(int fd)
{
	char link[32], path[PATH_MAX] = "";

	snprintf(link, sizeof(link), "/proc/self/fd/%d", fd);
	return readlink(link, path, sizeof(path) - 1) > 0 && claims_path(path);
}

static int dump_mapping(int fd, const struct stat *file)
{
	return S_ISCHR(file->st_mode) && claims(fd) ? 0 : -ENOTSUP;
}
CR_PLUGIN_REGISTER_HOOK(CR_PLUGIN_HOOK__HANDLE_DEVICE_VMA, dump_mapping)

static int dump_descriptor(int fd, int id)
{
	int image;
	bool written;

	if (!claims(fd))
		return -ENOTSUP;
	image = openat(criu_get_image_dir(), IMAGE, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
	if (image < 0)
		return -errno;
	written = write(image, &id, sizeof(id)) == sizeof(id);
	return !close(image) && written ? 0 : -EIO;
}
CR_PLUGIN_REGISTER_HOOK(CR_PLUGIN_HOOK__DUMP_EXT_FILE, dump_descriptor)

/* Later versions of CRIU pass a second argument, which is safe to leave alone. */
static int restore_descriptor(int id)
{
	int image = openat(criu_get_image_dir(), IMAGE, O_RDONLY | O_CLOEXEC), claimed, fd;
	bool found = false;

	if (image < 0)
		return errno == ENOENT ? -ENOTSUP : -errno;
	while (!found && read(image, &claimed, sizeof(claimed)) == sizeof(claimed))
		found = claimed == id;
	close(image);
	if (!found)
		return -ENOTSUP;
	/* An eventfd can sit in an epoll set, never becomes readable, and can itself be dumped. */
	fd = eventfd(0, EFD_NONBLOCK);
	return fd < 0 ? -errno : fd;
}
CR_PLUGIN_REGISTER_HOOK(CR_PLUGIN_HOOK__RESTORE_EXT_FILE, restore_descriptor)

/*
 * A mapping of /dev/zero is fresh memory of just the right size. CRIU neither uses nor closes the
 * descriptor when the mapping before had the same file; O_DSYNC marks it for the library to close.
 */
static int restore_mapping(const char *path, uint64_t address, uint64_t offset, uint64_t *new_offset, int *fd)
{
	(void)address;
	(void)offset;
	if (!claims_path(path))
		return -ENOTSUP;
	*new_offset = 0;
	*fd = open("/dev/zero", O_RDWR | O_DSYNC | O_CLOEXEC);
	return *fd < 0 ? -errno : 1;
}
CR_PLUGIN_REGISTER_HOOK(CR_PLUGIN_HOOK__UPDATE_VMA_MAP, restore_mapping)
