#include "courier.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <sys/un.h>
#include <unistd.h>

#include "gate.h"
#include "parting.h"

#define MOST_BYTES (MOST_ITEMS * 64)
#define PATIENCE_SECONDS 10

static int listener = -1;
static atomic_int connection = -1;

static struct sockaddr_un address_of(int pid)
{
	struct sockaddr_un address = { .sun_family = AF_UNIX };

	snprintf(address.sun_path, sizeof(address.sun_path), "%s/memory.%d", control_folder(), pid);
	return address;
}

static bool send_message(int fd, const char *head, const struct parcel *parcel)
{
	const int64_t deadline = deadline_in(PATIENCE_SECONDS * 1000);
	const size_t bytes = parcel->count * sizeof(int);
	_Alignas(struct cmsghdr) char space[CMSG_SPACE(sizeof(parcel->fds))] = { 0 };
	struct iovec parts[] = { { (void *)head, strlen(head) }, { parcel->text.data, parcel->text.length } };
	struct msghdr message = { .msg_iov = parts, .msg_iovlen = 2 };

	if (bytes) {
		message.msg_control = space;
		message.msg_controllen = CMSG_SPACE(bytes);
		*CMSG_FIRSTHDR(&message) =
			(struct cmsghdr){ .cmsg_len = CMSG_LEN(bytes), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS };
		memcpy(CMSG_DATA(CMSG_FIRSTHDR(&message)), parcel->fds, bytes);
	}
	/* The kernel limits the descriptors that all of a user's processes have on their way. */
	while (sendmsg(fd, &message, MSG_NOSIGNAL) < 0) {
		if ((errno != ETOOMANYREFS && errno != EINTR) || deadline_in(0) > deadline)
			return false;
		nap(POLL_MICROSECONDS);
	}
	return !parcel->text.overflowed;
}

/* `text` has MOST_BYTES. */
static bool receive_message(int fd, char *text, struct parcel *parcel)
{
	_Alignas(struct cmsghdr) char space[CMSG_SPACE(sizeof(parcel->fds))];
	struct iovec part = { text, MOST_BYTES - 1 };
	struct msghdr message = {
		.msg_iov = &part, .msg_iovlen = 1, .msg_control = space, .msg_controllen = sizeof(space)
	};
	const ssize_t length = TEMP_FAILURE_RETRY(recvmsg(fd, &message, MSG_CMSG_CLOEXEC));
	const struct cmsghdr *rights = length > 0 ? CMSG_FIRSTHDR(&message) : NULL;

	text[length > 0 ? length : 0] = '\0';
	parcel->count = rights ? (rights->cmsg_len - CMSG_LEN(0)) / sizeof(int) : 0;
	if (rights)
		memcpy(parcel->fds, CMSG_DATA(rights), parcel->count * sizeof(int));
	return length > 0 && !(message.msg_flags & (MSG_TRUNC | MSG_CTRUNC));
}

bool courier_flush(struct answer *answer)
{
	const bool sent = !answer->parcel.count || send_message(answer->connection, "more\n", &answer->parcel);

	answer->parcel.count = answer->parcel.text.length = 0;
	return sent;
}

bool courier_add(struct answer *answer, int fd)
{
	answer->parcel.fds[answer->parcel.count++] = fd;
	return answer->parcel.count < MOST_ITEMS || courier_flush(answer);
}

static void be_patient(int fd)
{
	const struct timeval patience = { .tv_sec = PATIENCE_SECONDS };

	setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof(patience));
	setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof(patience));
}

/* What the keeper sent is closed before the last message, so that it then knows who has a reference. */
static void serve(int fd)
{
	struct answer answer = { .connection = fd };
	struct parcel given = { 0 };
	char text[MOST_BYTES], *lines = text;
	struct ucred peer;
	socklen_t size = sizeof(peer);
	bool done = false;

	if (getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &size) || (peer.uid && peer.uid != geteuid()))
		return;
	be_patient(fd);
	if (receive_message(fd, text, &given)) {
		const char *verb = control_line(&lines);

		done = parting_answer(verb, lines, &given, &answer);
	} else {
		control_printf(&answer.why, "it has too many open files (see ulimit -n)");
	}
	while (given.count)
		close(given.fds[--given.count]);
	send_message(fd, done ? "ok" : "failed ", &(struct parcel){ .text = answer.why });
	free(answer.parcel.text.data);
	free(answer.why.data);
}

static void *listen_forever(void *unused)
{
	pthread_setname_np(pthread_self(), "ranksnap-memory");
	gate_exempt_thread();
	for (;;) {
		if ((connection = accept4(listener, NULL, NULL, SOCK_CLOEXEC)) >= 0) {
			serve(connection);
			close(atomic_exchange(&connection, -1));
		} else if (errno == EBADF || errno == ENOTSOCK || errno == EINVAL) {
			gate_fault("the job has closed the socket for its GPU memory");
			return unused;
		} else {
			nap(5000);
		}
	}
}

void courier_start(void)
{
	const struct sockaddr_un address = listener < 0 ? address_of(getpid()) : (struct sockaddr_un){ 0 };

	if (listener >= 0)
		return;
	unlink(address.sun_path); /* left by an earlier program with this pid */
	listener = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
	if (bind(listener, (const void *)&address, sizeof(address)) || listen(listener, SOMAXCONN) ||
	    control_spawn(listen_forever, NULL))
		gate_fault("it cannot listen on the socket for its GPU memory");
}

int courier_borrow(int pid, uint64_t block)
{
	const struct sockaddr_un address = address_of(pid);
	const int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
	struct parcel lent = { 0 };
	char text[MOST_BYTES];

	snprintf(text, sizeof(text), "lend\n%" PRIu64 "\n", block);
	if (!TEMP_FAILURE_RETRY(connect(fd, (const void *)&address, sizeof(address))) && send_message(fd, text, &lent))
		receive_message(fd, text, &lent);
	close(fd);
	return lent.count ? lent.fds[0] : -1;
}

static void in_child(void)
{
	if (listener >= 0)
		close(listener);
	if (connection >= 0)
		close(connection);
	listener = connection = -1;
}

__attribute__((constructor)) static void watch_forks(void)
{
	pthread_atfork(NULL, NULL, in_child);
}

__attribute__((destructor)) static void remove_socket(void)
{
	if (listener >= 0)
		unlink(address_of(getpid()).sun_path);
}
