/* UCC's all-reduce. A session is a context and a team of two, so each has a UCX worker of its own. */
#include <ucc/api/ucc.h>

#include "rounds.h"

static ucc_lib_h library;

struct session {
	ucc_context_h context;
	ucc_team_h team;
};

static ucc_status_t gather(void *own, void *all, size_t size, void *unused, void **request)
{
	*request = unused;
	memcpy((char *)all + is_client * size, own, size);
	exchange(channel, own, (char *)all + !is_client * size, size);
	return UCC_OK;
}

static ucc_status_t is_done(void *request)
{
	(void)request;
	return UCC_OK;
}

static struct session *open_session(void)
{
	const ucc_oob_coll_t oob = { gather, is_done, is_done, &channel, 2, is_client };
	struct session *session = malloc(sizeof(*session));
	ucc_context_config_h settings;
	ucc_status_t status;

	CHECK(!ucc_context_config_read(library, NULL, &settings));
	CHECK(!ucc_context_create(library, &(ucc_context_params_t){ .mask = UCC_CONTEXT_PARAM_FIELD_OOB, .oob = oob }, settings,
				  &session->context));
	CHECK(!ucc_team_create_post(&session->context, 1, &(ucc_team_params_t){ .mask = UCC_TEAM_PARAM_FIELD_OOB, .oob = oob },
				    &session->team));
	for (; (status = ucc_team_create_test(session->team)) == UCC_INPROGRESS; rest())
		ucc_context_progress(session->context);
	CHECK(status == UCC_OK);
	return session;
}

static void do_round(struct session *session, uint64_t round)
{
	static uint64_t own[WORDS], sums[WORDS];
	ucc_coll_args_t sum = {
		.coll_type = UCC_COLL_TYPE_ALLREDUCE,
		.op = UCC_OP_SUM,
		.src.info = { own, WORDS, UCC_DT_UINT64, UCC_MEMORY_TYPE_HOST },
		.dst.info = { sums, WORDS, UCC_DT_UINT64, UCC_MEMORY_TYPE_HOST },
	};
	ucc_coll_req_h request;
	ucc_status_t status;

	for (size_t i = 0; i < WORDS; i++)
		own[i] = word_of(is_client, round, i);
	CHECK(!ucc_collective_init(&sum, &request, session->team) && !ucc_collective_post(request));
	for (; (status = ucc_collective_test(request)) > UCC_OK; rest())
		ucc_context_progress(session->context);
	CHECK(status == UCC_OK && !ucc_collective_finalize(request));
	for (size_t i = 0; i < WORDS; i++)
		CHECK_EQUAL(sums[i], word_of(false, round, i) + word_of(true, round, i));
	/* The peer may need this end's answers for its own to finish. */
	CHECK(write(channel, "", 1) == 1);
	for (; recv(channel, &(char){ 0 }, 1, MSG_DONTWAIT) < 0; rest())
		ucc_context_progress(session->context);
}

int main(int argc, char **argv)
{
	const ucc_lib_params_t alone = { .mask = UCC_LIB_PARAM_FIELD_THREAD_MODE, .thread_mode = UCC_THREAD_SINGLE };
	ucc_lib_config_h settings;

	CHECK(argc > 1 && !ucc_lib_config_read(NULL, NULL, &settings) && !ucc_init(&alone, settings, &library));
	return run_rounds("ucc", argv);
}
