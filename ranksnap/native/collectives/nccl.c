/* NCCL's entry points. Its types are spelt out by size, so that no NCCL is needed to build. */
#include <pthread.h>
#include <stdlib.h>
#include <sys/random.h>
#include <sys/uio.h>
#include <unistd.h>

#include "control.h"
#include "cut.h"
#include "real.h"

#pragma weak ranksnap_gate_note

enum { SUCCESS = 0, INVALID_USAGE = 5, IN_PROGRESS = 7 };
enum { SHRINK_ABORT = 1 };

struct unique_id {
	char bytes[128];
};

struct awaited_signals {
	int count, peer, index, context;
};

int ncclCommCount(void *comm, int *size);
int ncclCommUserRank(void *comm, int *rank);

/* NCCL calls some of its own exports. Only the application's calls count. */
static __thread unsigned calls, groups;
/* The process uses a communicator whose ranks have no name for it in common, such as a grown one. */
static _Atomic bool unnamed;

#define CALL(name, ...)                                                \
	({                                                             \
		typeof(&name) real = REAL(name);                       \
		calls++;                                               \
		int result = real ? real(__VA_ARGS__) : INVALID_USAGE; \
		calls--;                                               \
		result;                                                \
	})

static bool accepted(int status)
{
	return status == SUCCESS || status == IN_PROGRESS;
}

static int leave(int status)
{
	if (!calls && !groups)
		cut_rest();
	return status;
}

/* A split that is grouped or non-blocking fills in its handle later. */
static struct unborn {
	struct unborn *next;
	void **place; /* NULL once the application has put it to another use, and `comm` is what it held */
	void *comm;
	uint64_t id;
	pthread_t grouped_by;
} *_Atomic unborn;
static pthread_mutex_t unborn_lock = PTHREAD_MUTEX_INITIALIZER;

static void *handle_of(const struct unborn *child)
{
	void *comm = child->comm;
	struct iovec to = { &comm, sizeof(comm) }, from = { child->place, sizeof(comm) };

	/* The application may have freed the place by now. */
	return !child->place || process_vm_readv(getpid(), &to, 1, &from, 1, 0) > 0 ? comm : NULL;
}

/* Takes the child with this handle off the list; with NULL, any that this thread's group has made. */
static struct unborn take_child(void *comm)
{
	LOCKED(&unborn_lock);
	for (struct unborn *_Atomic *link = &unborn, *child; (child = *link); link = (void *)&child->next)
		if (comm ? handle_of(child) == comm : pthread_equal(child->grouped_by, pthread_self())) {
			struct unborn found = { .comm = handle_of(child), .id = child->id };

			*link = child->next;
			free(child);
			return found;
		}
	return (struct unborn){ 0 };
}

static void add_child(void *comm, uint64_t id)
{
	int rank, size;

	if (comm && CALL(ncclCommUserRank, comm, &rank) == SUCCESS && CALL(ncclCommCount, comm, &size) == SUCCESS)
		cut_add(comm, id, rank, size);
}

/* Before NCCL is given a place for a handle, which may still hold that of an earlier child. */
static void vacate(void **place)
{
	LOCKED(&unborn_lock);
	for (struct unborn *child = unborn; child && place; child = child->next)
		if (child->place == place) {
			child->comm = handle_of(child);
			child->place = NULL;
		}
}

static void expect_child(int status, void **place, uint64_t id)
{
	struct unborn *child;

	if (id && status == SUCCESS && !groups && *place) {
		add_child(*place, id);
	} else if (id && (child = malloc(sizeof(*child)))) {
		LOCKED(&unborn_lock);
		*child = (struct unborn){ .next = unborn, .place = place, .id = id, .grouped_by = groups ? pthread_self() : 0 };
		unborn = child;
	}
}

/* A group that has ended has filled in its handles. The rest are known at their first use. */
static void settle_children(int status)
{
	for (struct unborn child; status != IN_PROGRESS && (child = take_child(NULL)).id;)
		add_child(status == SUCCESS ? child.comm : NULL, child.id);
	LOCKED(&unborn_lock);
	for (struct unborn *child = unborn; child; child = child->next)
		if (pthread_equal(child->grouped_by, pthread_self()))
			child->grouped_by = 0;
}

static void adopt(void *comm)
{
	uint64_t id;
	int size;

	if (!comm || cut_knows(comm))
		return;
	if (unborn && (id = take_child(comm).id))
		add_child(comm, id);
	else if (!unnamed && control_folder() && CALL(ncclCommCount, comm, &size) == SUCCESS && size > 1)
		unnamed = true;
}

int ncclGroupStart(void)
{
	groups += !calls;
	return CALL(ncclGroupStart);
}

int ncclGroupEnd(void)
{
	int status;

	groups -= !calls && groups;
	status = CALL(ncclGroupEnd);
	if (!calls && !groups && unborn)
		settle_children(status);
	return leave(status);
}

int ncclGroupSimulateEnd(void *estimate)
{
	groups -= !calls && groups;
	return leave(CALL(ncclGroupSimulateEnd, estimate));
}

static void issue(const struct work *work, void *stream)
{
	if (calls)
		return;
	adopt(work->comm);
	cut_issue(work, 1, false, stream);
}

/* A captured operation counts too, since NCCL may connect to the peers for it there and then. */
static void judge(int status, const struct work *work, void *const *stream)
{
	if (calls)
		return;
	if (!accepted(status))
		cut_retract(work, 1);
	else if (stream && ranksnap_gate_note && cut_knows(work->comm))
		ranksnap_gate_note(*stream, work);
}

static int issued(int status, const struct work *work, void *const *stream)
{
	judge(status, work, stream);
	return leave(status);
}

#define UNWRAP(...) __VA_ARGS__
#define OPERATION(name, operation, peer, parameters, arguments)                            \
	int name(UNWRAP parameters, void *comm, void *stream)                              \
	{                                                                                  \
		const struct work work = { comm, operation, peer, 1 };                     \
                                                                                           \
		issue(&work, stream);                                                      \
		return issued(CALL(name, UNWRAP arguments, comm, stream), &work, &stream); \
	}
#define BUFFERS const void *in, void *out, size_t count, int type

OPERATION(ncclAllGather, COLLECTIVE, 0, (BUFFERS), (in, out, count, type))
OPERATION(ncclAlltoAll, COLLECTIVE, 0, (BUFFERS), (in, out, count, type))
OPERATION(ncclAllReduce, COLLECTIVE, 0, (BUFFERS, int op), (in, out, count, type, op))
OPERATION(ncclReduceScatter, COLLECTIVE, 0, (BUFFERS, int op), (in, out, count, type, op))
OPERATION(ncclReduce, COLLECTIVE, 0, (BUFFERS, int op, int root), (in, out, count, type, op, root))
OPERATION(ncclBroadcast, COLLECTIVE, 0, (BUFFERS, int root), (in, out, count, type, root))
OPERATION(ncclGather, COLLECTIVE, 0, (BUFFERS, int root), (in, out, count, type, root))
OPERATION(ncclScatter, COLLECTIVE, 0, (BUFFERS, int root), (in, out, count, type, root))
OPERATION(ncclBcast, COLLECTIVE, 0, (void *data, size_t count, int type, int root), (data, count, type, root))
OPERATION(ncclSend, SEND, peer, (const void *in, size_t count, int type, int peer), (in, count, type, peer))
OPERATION(ncclRecv, RECEIVE, peer, (void *out, size_t count, int type, int peer), (out, count, type, peer))
OPERATION(ncclSignal, SIGNAL, peer, (int peer, int index, int context, unsigned flags), (peer, index, context, flags))
OPERATION(ncclPutSignal, SIGNAL, peer,
	  (const void *in, size_t count, int type, int peer, void *window, size_t offset, int index, int context,
	   unsigned flags),
	  (in, count, type, peer, window, offset, index, context, flags))

#define AWAITED(signals, comm) (&(struct work){ comm, AWAIT_SIGNAL, (signals).peer, (signals).count })

int ncclWaitSignal(int count, struct awaited_signals *signals, void *comm, void *stream)
{
	int status;

	for (int i = 0; signals && i < count; i++)
		issue(AWAITED(signals[i], comm), stream);
	status = CALL(ncclWaitSignal, count, signals, comm, stream);
	for (int i = 0; signals && i < count; i++)
		judge(status, AWAITED(signals[i], comm), &stream);
	return leave(status);
}

/* These give no stream work, but every rank makes the call, and waits there for the others. */
#define MEETING(name, parameters, arguments)                              \
	int name(UNWRAP parameters)                                       \
	{                                                                 \
		const struct work work = { comm, COLLECTIVE, 0, 1 };      \
                                                                          \
		issue(&work, NULL);                                       \
		return issued(CALL(name, UNWRAP arguments), &work, NULL); \
	}

MEETING(ncclCommWindowRegister, (void *comm, void *data, size_t size, void **window, int flags),
	(comm, data, size, window, flags))
MEETING(ncclCommSuspend, (void *comm, int flags), (comm, flags))
MEETING(ncclCommResume, (void *comm), (comm))
MEETING(ncclDevCommCreate, (void *comm, const void *requirements, void *made), (comm, requirements, made))

/* A communicator of one rank waits for nobody, so it leaves the library inert. */
static bool joining(int size)
{
	if (calls || size < 2 || !cut_activate())
		return false;
	cut_move();
	return true;
}

static int joined(bool counted, int status, void **comm, const struct unique_id *id, int rank, int size)
{
	if (counted && accepted(status))
		cut_add(*comm, cut_hash(0, id, sizeof(*id)), rank, size);
	return leave(status);
}

int ncclCommInitRank(void **comm, int size, struct unique_id id, int rank)
{
	bool counted = joining(size);

	return joined(counted, CALL(ncclCommInitRank, comm, size, id, rank), comm, &id, rank, size);
}

int ncclCommInitRankConfig(void **comm, int size, struct unique_id id, int rank, void *config)
{
	bool counted = joining(size);

	return joined(counted, CALL(ncclCommInitRankConfig, comm, size, id, rank, config), comm, &id, rank, size);
}

int ncclCommInitRankScalable(void **comm, int size, int rank, int count, struct unique_id *ids, void *config)
{
	bool counted = joining(size);

	return joined(counted, CALL(ncclCommInitRankScalable, comm, size, rank, count, ids, config), comm, ids,
		      rank, size);
}

int ncclCommInitAll(void **comms, int size, const int *devices)
{
	bool counted = joining(size);
	int status = CALL(ncclCommInitAll, comms, size, devices);
	uint64_t id;

	if (counted && accepted(status) && getrandom(&id, sizeof(id), 0) == sizeof(id))
		for (int rank = 0; rank < size; rank++)
			cut_add(comms[rank], id, rank, size);
	return leave(status);
}

/* A collective of the parent's. A rank with a negative colour takes part, and gets no communicator. */
int ncclCommSplit(void *parent, int color, int key, void **comm, void *config)
{
	const struct work work = { parent, COLLECTIVE, 0, 1 };
	uint64_t id;
	int status;

	issue(&work, NULL);
	vacate(comm);
	status = CALL(ncclCommSplit, parent, color, key, comm, config);
	id = calls || !accepted(status) ? 0 : cut_split_id(parent, color);
	expect_child(status, comm, color < 0 ? 0 : id);
	return issued(status, &work, NULL);
}

/* For a call that not all of the communicator's ranks need make, and that is therefore neither counted nor held. */
static void go_alone(void *comm)
{
	if (calls)
		return;
	adopt(comm);
	if (cut_knows(comm))
		cut_move();
}

int ncclCommShrink(void *parent, int *excluded, int count, void **comm, void *config, int flags)
{
	int status;

	go_alone(parent);
	vacate(comm);
	status = CALL(ncclCommShrink, parent, excluded, count, comm, config, flags);
	if (!calls && accepted(status)) {
		expect_child(status, comm, cut_shrink_id(parent, excluded, count));
		if (flags & SHRINK_ABORT)
			cut_revoke(parent);
	}
	return leave(status);
}

/* The newcomers have no parent, and the others need not have their id. So the result stays without a name. */
int ncclCommGrow(void *parent, int size, const struct unique_id *id, int rank, void **comm, void *config)
{
	const struct work work = { parent, COLLECTIVE, 0, 1 };

	issue(&work, NULL);
	joining(size);
	vacate(comm);
	return issued(CALL(ncclCommGrow, parent, size, id, rank, comm, config), &work, NULL);
}

int ncclCommFinalize(void *comm)
{
	go_alone(comm);
	return leave(CALL(ncclCommFinalize, comm));
}

int ncclCommRevoke(void *comm, int flags)
{
	int status;

	go_alone(comm);
	status = CALL(ncclCommRevoke, comm, flags);
	if (accepted(status))
		cut_revoke(comm);
	return leave(status);
}

static void *end_communicator(void *comm)
{
	if (comm && unborn)
		take_child(comm);
	return cut_close(comm);
}

/* It waits for the rank's own kernels, so the peers must still be shown how far to go. */
int ncclCommDestroy(void *comm)
{
	void *closed = end_communicator(comm);
	const int status = CALL(ncclCommDestroy, comm);

	cut_forget(closed);
	return status;
}

int ncclCommAbort(void *comm)
{
	cut_forget(end_communicator(comm));
	return CALL(ncclCommAbort, comm);
}

/* In any other library, NCCL's proxy threads are no guests of the gate, so its kernels must end before the drain. */
bool ranksnap_cut_counts(const void *caller)
{
	return !unnamed && real_is_libnccl(calls ? NULL : caller);
}

void ranksnap_cut_launch(const struct work *works, size_t count, bool uncounted, const void *stream)
{
	if (uncounted && cut_activate())
		cut_step(stream, count);
	if (count)
		cut_issue(works, count, true, stream);
	else if (!uncounted)
		cut_yield(stream);
}

void ranksnap_cut_launched(const struct work *refused, size_t count)
{
	if (count)
		cut_retract(refused, count);
	leave(SUCCESS);
}
