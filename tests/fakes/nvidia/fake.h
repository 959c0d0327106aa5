/* A stand-in for NVIDIA's driver. The checkpoint calls run in the caller, and reach the target
 * through a mailbox at a fixed address of its memory, so they work across namespaces and CRIU. */
#pragma once
#define _GNU_SOURCE
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

enum { OK = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, DEVICE_UNAVAILABLE = 46, NO_DEVICE = 100,
       INVALID_DEVICE = 101, INVALID_CONTEXT = 201, OPERATING_SYSTEM = 304, INVALID_HANDLE = 400, ILLEGAL_STATE = 401,
       NOT_FOUND = 500, NOT_READY = 600, PEER_ALREADY_ENABLED = 704, PEER_NOT_ENABLED = 705,
       CONTEXT_DESTROYED = 709, ALREADY_REGISTERED = 712, NOT_REGISTERED = 713, NOT_SUPPORTED = 801,
       CAPTURE_INVALIDATED = 901, UNKNOWN = 999 };
enum { RUNNING, LOCKED, CHECKPOINTED, FAILED };
enum { LOCK, CHECKPOINT, RESTORE, UNLOCK, BREAK };

int cuInit(unsigned flags);
int cuGetErrorString(int error, const char **text);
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

void fake_count_start(int pid);
