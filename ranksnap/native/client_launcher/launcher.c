/*
 * `bin/ranksnap` of the client folder that `toolchain/client.py` lays out.
 *
 * It is static, and starts the folder's interpreter through the folder's loader, so it needs nothing of
 * the image. It sets no variable, since the job inherits them all.
 */
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

int main(int argc, char **argv)
{
	static char self[PATH_MAX], libraries[PATH_MAX + 16], loader[PATH_MAX + 16], python[PATH_MAX + 16];
	char *start[] = { loader, "--library-path", libraries, python, "-B", "-m", "ranksnap" };
	size_t words = sizeof(start) / sizeof(*start);
	char *command[words + argc + 1];
	const char *folder;

	if (argc < 1 || readlink("/proc/self/exe", self, sizeof(self) - 1) < 0) {
		perror("ranksnap: /proc/self/exe");
		return 1;
	}
	folder = dirname(dirname(self));
	snprintf(libraries, sizeof(libraries), "%s/lib", folder);
	snprintf(loader, sizeof(loader), "%s/lib/ld.so", folder);
	snprintf(python, sizeof(python), "%s/lib/python", folder);
	memcpy(command, start, sizeof(start));
	memcpy(command + words, argv + 1, argc * sizeof(*argv));
	execv(loader, command);
	perror(loader);
	return 1;
}
