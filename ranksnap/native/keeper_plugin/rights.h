/*
 * Where a job's user has chosen its mounts, a path can lead anywhere, and somewhere else a moment later. So CRIU
 * then opens, makes and removes files with that user's rights. It needs the user's ids in any case, since root
 * cannot make a file on a tmpfs that was mounted in a user namespace.
 */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

/* Among the job's mounts. RANKSNAP_AS_USER has a descriptor of the image's folder, the user, the group and the groups. */
bool rights_confine(void);
/* As openat. */
int rights_open(int folder, const char *name, int flags, mode_t mode);
