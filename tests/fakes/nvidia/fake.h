/* A stand-in for NVIDIA's driver. The checkpoint calls run in the caller, and reach the target
 * through a mailbox at a fixed address of its memory, so they work across namespaces and CRIU. */
#pragma once
#define _GNU_SOURCE
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

enum { OK = 0, INVALID_VALUE = 1, NOT_INITIALIZED = 3, NO_DEVICE = 100, OPERATING_SYSTEM = 304,
       ILLEGAL_STATE = 401, NOT_FOUND = 500, NOT_READY = 600, CAPTURE_INVALIDATED = 901, UNKNOWN = 999 };
enum { RUNNING, LOCKED, CHECKPOINTED, FAILED };
enum { LOCK, CHECKPOINT, RESTORE, UNLOCK, BREAK };

#define MAILBOX ((struct mailbox *)0x200000000000)
#define MAGIC 0x66616b6563756461ULL
#define UUID_TEXT 41

/* tests/fakes/gpu.py reads the fields up to `gpu`. */
struct mailbox {
	uint64_t magic;
	uint64_t device_bytes;
	int32_t rank;
	int32_t state;
	char folder[512];
	char gpu[48];
	int32_t request_fd;
	int32_t result;
	uint64_t answered;
};

struct request {
	uint64_t ticket;
	int32_t action;
	uint32_t timeout_ms;
	char gpu[48];
};

const char *driver_folder(void);
FILE *open_in_folder(const char *name, const char *mode);
bool gpu_uuid(unsigned index, char uuid[UUID_TEXT]);
bool read_mailbox(int pid, struct mailbox *copy);

int cuInit(unsigned flags);
int cuGetErrorString(int error, const char **text);
int cuEventCreate(uint64_t **event);
int cuMemcpy(void *to, const void *from, size_t size);
int cuLaunchHostFunc(void *stream, void (*function)(void *), void *argument);

struct lock_args { unsigned timeout_ms; char reserved[60]; };
struct gpu_pair { unsigned char from[16], to[16]; };
struct restore_args { struct gpu_pair *pairs; unsigned count; char reserved[52]; };

int cuCheckpointProcessGetState(int pid, int *state);
int cuCheckpointProcessLock(int pid, struct lock_args *args);
int cuCheckpointProcessCheckpoint(int pid, void *args);
int cuCheckpointProcessRestore(int pid, struct restore_args *args);
int cuCheckpointProcessUnlock(int pid, void *args);
