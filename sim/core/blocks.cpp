#include "blocks.h"

#include "threads.h"

namespace mindspeed_sim {

void Blocks::Run(const std::function<void(uint32_t)>& body) {
    body_ = &body;
    const auto start = [this](int64_t block) {
        if (!started_[block].exchange(true)) RunBlock(block);
    };
    if (oneAtATime_) {
        for (size_t block = 0; block < started_.size(); ++block) start(block);
    } else {
        ParallelFor(started_.size(), start);
    }
    for (std::thread& thread : threads_) thread.join();
    if (error_) std::rethrow_exception(error_);
}

void Blocks::RunBlock(uint32_t block) {
    std::unique_lock turn(turn_, std::defer_lock);
    if (oneAtATime_) turn.lock();
    std::exception_ptr error;
    try {
        if (!failed_) (*body_)(block);
    } catch (...) {
        error = std::current_exception();
    }
    const std::lock_guard guard(lock_);
    if (error && !failed_.exchange(true)) error_ = error;
    --running_;
    changed_.notify_all();
}

template <typename Wait>
void Blocks::StandAside(std::unique_lock<std::mutex>& guard, Wait wait) {
    for (size_t block = 0; block < started_.size(); ++block) {
        if (!started_[block].exchange(true)) threads_.emplace_back(&Blocks::RunBlock, this, block);
    }
    if (oneAtATime_) turn_.unlock();
    wait();
    guard.unlock();
    if (oneAtATime_) turn_.lock();
}

void Blocks::Post(uint32_t mailbox) {
    const std::lock_guard guard(lock_);
    Mailbox& box = mailboxes_[mailbox];
    if (++box.posts > 0) return;
    ++box.woken, ++running_;
    changed_.notify_all();
}

bool Blocks::Take(uint32_t mailbox) {
    std::unique_lock guard(lock_);
    Mailbox& box = mailboxes_[mailbox];
    if (--box.posts >= 0) return true;
    --running_;
    bool arrived = false;
    StandAside(guard, [&] {
        changed_.wait(guard, [&] { return box.woken > 0 || running_ <= 0 || failed_; });
        arrived = box.woken > 0;
        box.woken -= arrived;
    });
    return arrived && !failed_;
}

bool Blocks::Yield() {
    std::unique_lock guard(lock_);
    StandAside(guard, [&] { changed_.wait_for(guard, std::chrono::microseconds(100)); });
    return !failed_;
}

}  // namespace mindspeed_sim
