/* Circular doubly linked lists, threaded through a member named `link`. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

struct list {
	struct list *next, *previous;
};

#define LIST_INIT(name) { &(name), &(name) }
#define CONTAINER(pointer, type, member) ((type *)((char *)(pointer) - offsetof(type, member)))

/* The body may remove `item`, and no other. */
#define FOR_EACH(type, item, head)                                                                  \
	for (type *item = CONTAINER((head)->next, type, link), *item##_next;                        \
	     &item->link != (head) && (item##_next = CONTAINER(item->link.next, type, link), true); \
	     item = item##_next)

static inline void list_init(struct list *head)
{
	head->next = head->previous = head;
}

static inline bool list_empty(const struct list *head)
{
	return head->next == head;
}

static inline void list_append(struct list *head, struct list *item)
{
	item->next = head;
	item->previous = head->previous;
	head->previous = head->previous->next = item;
}

static inline void list_remove(struct list *item)
{
	item->previous->next = item->next;
	item->next->previous = item->previous;
	list_init(item);
}
