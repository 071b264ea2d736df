#include "threads.h"

#include <torch/csrc/stable/c/shim.h>
#include <unistd.h>

#include <atomic>
#include <exception>
#include <mutex>
#include <stdexcept>
#include <vector>

namespace mindspeed_sim {
namespace {

const pid_t kLoadingProcess = getpid();

struct Job {
    const std::function<void(int64_t)>& work;
    std::vector<std::atomic<bool>> taken;
    std::mutex lock;
    std::exception_ptr error;
};

// A thread works up its own share, and then helps with what is left, from the far end.
void RunRange(int64_t begin, int64_t end, void* context) {
    Job& job = *static_cast<Job*>(context);
    try {
        const auto take = [&job](int64_t index) {
            if (!job.taken[index].exchange(true)) job.work(index);
        };
        for (int64_t index = begin; index < end; ++index) take(index);
        for (int64_t index = job.taken.size(); index-- > 0;) take(index);
    } catch (...) {
        const std::lock_guard guard(job.lock);
        if (!job.error) job.error = std::current_exception();
    }
}

}  // namespace

void ParallelFor(int64_t count, const std::function<void(int64_t)>& work) {
    Job job{work, std::vector<std::atomic<bool>>(count), {}, {}};
    // A forked child inherits OpenMP's pool without its threads, and would wait for them for ever.
    // Unlike at::parallel_for, torch_parallel_for runs inside PyTorch's library, so we link no OpenMP of our own.
    if (getpid() != kLoadingProcess) {
        RunRange(0, count, &job);
    } else if (torch_parallel_for(0, count, 1, RunRange, &job) != AOTI_TORCH_SUCCESS) {
        throw std::runtime_error("PyTorch's thread pool failed");
    }
    if (job.error) std::rethrow_exception(job.error);
}

}  // namespace mindspeed_sim
