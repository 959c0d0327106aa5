/*
 * PyTorch times each collective by the monotonic clock, from before the call of NCCL at which a rank is held.
 * That clock runs on in a pause, so after a long one its watchdog would abort a job in which nothing is late.
 * No variable sets that timeout, but PyTorch calls the check by an exported name.
 */
#include "cut.h"
#include "real.h"

/* bool c10d::ProcessGroupNCCL::WorkNCCL::checkTimeout(std::optional<std::chrono::milliseconds>) */
bool _ZN4c10d16ProcessGroupNCCL8WorkNCCL12checkTimeoutESt8optionalINSt6chrono8durationIlSt5ratioILl1ELl1000EEEEE(
	void *work, int64_t milliseconds, uint64_t given)
{
	static void *_Atomic cache;
	bool (*real)(void *, int64_t, uint64_t) = real_function(__func__, &cache);

	if (cut_activate() && cut_was_held_lately())
		return false;
	return real && real(work, milliseconds, given);
}
