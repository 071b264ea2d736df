#include "threads.h"

#include <ATen/EmptyTensor.h>
#include <ATen/TensorIterator.h>
#include <unistd.h>

#include <atomic>
#include <fstream>
#include <sstream>
#include <string>
#include <vector>

namespace mindspeed_sim {
namespace {

// Linux marks a process that has forked and not yet called exec, in the ninth field of its stat file.
bool WasForked() {
    constexpr uint64_t kForkedWithoutExec = 0x40;
    std::string stat;
    std::getline(std::ifstream("/proc/self/stat"), stat, '\0');
    // The second field is the program's name in parentheses, which may hold anything.
    std::istringstream fields(stat.substr(stat.rfind(')') + 1));
    std::string skipped;
    for (int field = 3; field < 9; ++field) fields >> skipped;
    uint64_t flags = 0;
    fields >> flags;
    return (flags & kForkedWithoutExec) != 0;
}

// A forked child inherits OpenMP's pool without its threads, and would wait for them for ever. That holds whether it
// forked before this library was loaded or after.
const pid_t kProcessWithThreads = WasForked() ? 0 : getpid();

}  // namespace

void ParallelFor(int64_t count, const std::function<void(int64_t)>& work) {
    if (count <= 1 || getpid() != kProcessWithThreads) {
        for (int64_t index = 0; index < count; ++index) work(index);
        return;
    }
    std::vector<std::atomic<bool>> taken(count);
    const auto take = [&](int64_t index) {
        if (!taken[index].exchange(true)) work(index);
    };
    // at::parallel_for would need an OpenMP of our own. An iterator's loop runs inside PyTorch's library, in every
    // version, so a byte stands for each index.
    const at::TensorBase indices = at::detail::empty_cpu({count}, at::kByte);
    const char* first = static_cast<const char*>(indices.const_data_ptr());
    // A thread works up its own share, and then helps with what is left, from the far end.
    const auto runShare = [&](char** share, const int64_t*, int64_t size, int64_t) {
        for (int64_t index = share[0] - first; index < share[0] - first + size; ++index) take(index);
        for (int64_t index = count; index-- > 0;) take(index);
    };
    at::TensorIteratorConfig().add_const_input(indices).build().for_each(runShare, /*grain_size=*/1);
}

}  // namespace mindspeed_sim
