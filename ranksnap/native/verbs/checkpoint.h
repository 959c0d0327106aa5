/* The steps behind the keeper's requests. */
#pragma once

#include "memory.h"

/* survey.c */
enum control_status survey(struct control_text *answer);
void report_gpu_memory(struct control_text *answer);

/* pinning.c */
void gpu_memory_note_freed(void);
enum control_status gpu_memory_deregister(bool *any, struct control_text *why);
bool mr_was_freed(const struct mr *mr);

/* dmabuf.c. `dmabufs_held` counts the job's own descriptors, and names them in `answer` if there is one. */
unsigned dmabufs_held(struct control_text *answer);
bool dmabufs_park(bool *any, struct control_text *why);
bool dmabufs_are_missing(void);
bool dmabufs_restore(struct control_text *why);
void dmabufs_disown(void);

/* rebuild.c, placeholders.c */
bool rebuild_is_needed(void);
bool rebuild(struct control_text *why);
bool register_missing_memory(struct control_text *why);
bool reconnect(struct control_text *why);
void placeholders_note(void);
void placeholders_remove(void);
