#include "threads.h"

#include <torch/csrc/stable/c/shim.h>
#include <unistd.h>

#include <exception>
#include <mutex>
#include <stdexcept>

namespace mindspeed_sim {
namespace {

const pid_t kLoadingProcess = getpid();

struct Job {
    const std::function<void(int64_t, int64_t)>& work;
    std::mutex lock;
    std::exception_ptr error;
};

void RunRange(int64_t begin, int64_t end, void* context) {
    Job& job = *static_cast<Job*>(context);
    try {
        job.work(begin, end);
    } catch (...) {
        const std::lock_guard guard(job.lock);
        if (!job.error) job.error = std::current_exception();
    }
}

}  // namespace

void ParallelFor(int64_t count, const std::function<void(int64_t, int64_t)>& work) {
    // A forked child inherits OpenMP's pool without its threads, and would wait for them for ever.
    if (getpid() != kLoadingProcess) return work(0, count);
    // Unlike at::parallel_for, this runs inside PyTorch's library, so we link no OpenMP runtime of our own.
    Job job{work, {}, {}};
    if (torch_parallel_for(0, count, 1, RunRange, &job) != AOTI_TORCH_SUCCESS) {
        throw std::runtime_error("PyTorch's thread pool failed");
    }
    if (job.error) std::rethrow_exception(job.error);
}

}  // namespace mindspeed_sim
