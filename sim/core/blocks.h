// Runs the blocks of a launch. They share a few threads, until one waits for another: then each gets its own.
#pragma once

#include <atomic>
#include <condition_variable>
#include <exception>
#include <functional>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

namespace mindspeed_sim {

class Blocks {
public:
    // With `oneAtATime`, a block runs alone until it ends or waits.
    Blocks(uint32_t count, bool oneAtATime) : oneAtATime_(oneAtATime), started_(count), running_(count) {}

    // Passes on the first exception.
    void Run(const std::function<void(uint32_t)>& body);

    void Post(uint32_t mailbox);
    // False if no block will ever post to it.
    bool Take(uint32_t mailbox);
    // For a block that polls memory: lets the others run. False if one of them has failed.
    bool Yield();

private:
    struct Mailbox {
        // Below zero, how many blocks wait.
        int32_t posts = 0;
        int32_t woken = 0;
    };

    void RunBlock(uint32_t block);
    template <typename Wait>
    void StandAside(std::unique_lock<std::mutex>& guard, Wait wait);

    const bool oneAtATime_;
    const std::function<void(uint32_t)>* body_ = nullptr;
    std::vector<std::atomic<bool>> started_;
    std::atomic<bool> failed_ = false;
    std::mutex turn_;

    std::mutex lock_;
    std::condition_variable changed_;
    // The blocks that have not ended and do not wait.
    int32_t running_;
    std::map<uint32_t, Mailbox> mailboxes_;
    std::vector<std::thread> threads_;
    std::exception_ptr error_;
};

}  // namespace mindspeed_sim
