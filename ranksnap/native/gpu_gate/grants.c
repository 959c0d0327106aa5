#include "grants.h"

#include <ctype.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "calls.h"
#include "identity.h"
#include "table.h"

#define VISIBLE "CUDA_VISIBLE_DEVICES"
/* How many restores the value of VISIBLE beside it already allows for. */
#define RESTORES "RANKSNAP_GPU_RESTORES"
#define NO_GPU "-1"
#define LONGEST_LIST (MOST_GPUS * UUID_TEXT)

struct grant {
	const char *if_unset;
	unsigned count;
	struct gpu {
		const char *old, *new, *number;
	} gpus[MOST_GPUS];
};

static const char *unless_nothing(const char *word)
{
	return word && strcmp(word, "-") ? word : NULL;
}

static void take_grant(char *line, struct grant *grant)
{
	struct gpu *gpu = grant->gpus;

	grant->if_unset = unless_nothing(control_word(&line));
	for (; gpu < grant->gpus + MOST_GPUS && (gpu->old = control_word(&line)) && (gpu->new = control_word(&line)); gpu++)
		gpu->number = unless_nothing(control_word(&line));
	grant->count = gpu - grant->gpus;
}

static bool begins(const char *uuid, const char *word)
{
	return !strncasecmp(uuid, word, strlen(word));
}

/* The digits that the text begins with, as the driver reads an index. See control.h for why not strtoul. */
static int leading_number(const char *text)
{
	int number = 0;

	for (; isdigit((unsigned char)*text) && number < INT_MAX / 10; text++)
		number = number * 10 + (*text - '0');
	return number;
}

/* A number stays a number, since programs parse the list themselves. */
static const char *translate_word(const struct grant *grant, const char *word)
{
	const bool is_number = isdigit((unsigned char)*word);
	const int number = leading_number(word);

	if (!is_number && strncmp(word, "GPU-", 4))
		return word;
	for (const struct gpu *gpu = grant->gpus; gpu < grant->gpus + grant->count; gpu++)
		if (gpu->number && (is_number ? number == gpu - grant->gpus : begins(gpu->old, word)))
			return is_number ? gpu->number : gpu->new;
	/* The job may have learnt it since, as from nvidia-smi. */
	for (const struct gpu *gpu = grant->gpus; gpu < grant->gpus + grant->count; gpu++)
		if (gpu->number && (is_number ? number == leading_number(gpu->number) : begins(gpu->new, word)))
			return word;
	return NO_GPU;
}

/* Frees the list that it is given. NULL is an unset variable. */
static char *translate(const struct grant *grant, char *list)
{
	char text[LONGEST_LIST], *rest = list;
	size_t used = 0;

	if (!list)
		return grant->if_unset ? enough(strdup(grant->if_unset)) : NULL;
	for (char *word; used < sizeof(text) && (word = strsep(&rest, ","));)
		used += snprintf(text + used, sizeof(text) - used, "%s%s", translate_word(grant, word + strspn(word, " \t+")),
				 rest ? "," : "");
	free(list);
	return enough(strdup(text));
}

static const char *value_of(const char *entry, const char *name)
{
	const size_t length = strlen(name);

	return !strncmp(entry, name, length) && entry[length] == '=' ? entry + length + 1 : NULL;
}

/* Bash has a getenv and a setenv of its own, which must not be called before it has started. */
static const char *variable(const char *name)
{
	const char *value = NULL;

	for (char **entry = environ; entry && *entry && !value; entry++)
		value = value_of(*entry, name);
	return value;
}

/* Returns the number of the job's restores, or 0 if the variable allows for all. Otherwise it sets `list`. */
static int catch_up(char **list)
{
	char *const text = identity_file("grants"), *cursor = text;
	const int seen = text ? leading_number(variable(RESTORES) ?: "0") : 0;
	struct grant grant;
	int restores = 0;

	for (char *line; (line = control_line(&cursor)); restores++) {
		if (restores == seen)
			*list = variable(VISIBLE) ? enough(strdup(variable(VISIBLE))) : NULL;
		if (restores >= seen) {
			take_grant(line, &grant);
			*list = translate(&grant, *list);
		}
	}
	free(text);
	return restores > seen ? restores : 0;
}

/* The process's own variable stays as it is: the rest of its memory has the old numbers too. */
char *grants_getenv(const char *name)
{
	char *list;

	return !strcmp(name, VISIBLE) && catch_up(&list) ? list : getenv(name);
}

/* In a new array, so that a runtime which reads the first one, as Go's does, has both variables of one time. */
__attribute__((constructor)) static void renew_environment(void)
{
	char *list, **renewed, **next;
	size_t count = 0;
	int restores;

	if (!control_folder() || !(restores = catch_up(&list)))
		return;
	while (environ[count])
		count++;
	next = renewed = enough(calloc(count + 3, sizeof(*renewed)));
	for (char **entry = environ; *entry; entry++)
		if (!value_of(*entry, VISIBLE) && !value_of(*entry, RESTORES))
			*next++ = *entry;
	if (asprintf(next++, RESTORES "=%d", restores) < 0 || (list && asprintf(next, VISIBLE "=%s", list) < 0))
		enough(NULL);
	free(list);
	environ = renewed;
}

bool grants_forbid(int device)
{
	char *const text = identity_file("grants"), *cursor = text, *last = NULL, uuid[UUID_TEXT];
	struct grant grant = { 0 };
	bool forbidden = false;

	for (char *line; (line = control_line(&cursor));)
		last = line;
	if (last && identity_uuid(device, uuid))
		take_grant(last, &grant);
	for (unsigned i = 0; i < grant.count; i++)
		forbidden |= !grant.gpus[i].number && !strcasecmp(grant.gpus[i].new, uuid);
	free(text);
	return forbidden;
}
