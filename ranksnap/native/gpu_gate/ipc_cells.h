/*
 * A table in the control folder, which all of a job's processes on a node map, and which a checkpoint saves with
 * the rest of /dev/shm. A process takes a cell, and gives it up later; any other can wait for that. A cell's name
 * includes its generation, so an old name is never taken for a new use. No name is 0.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#pragma GCC visibility push(hidden)

/* Maps the table, and returns a number that no other table has, or else 0. The rest may be called after that. */
uint64_t cells_open(void);

/* 0 if none is free. */
uint64_t cell_take(void);
void cell_give_up(uint64_t name);
/* False once it has been given up, or the process that took it has ended. */
bool cell_is_taken(uint64_t name);
void cell_await(uint64_t name);

/* A cell's value begins as 0. It can be read until the cell is taken again, and is 0 from then on. */
uint64_t cell_value(uint64_t name);
void cell_set_value(uint64_t name, uint64_t value);

#pragma GCC visibility pop
