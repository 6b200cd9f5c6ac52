#include "cpu/parallel.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

namespace ntkit::cpu {
namespace {

using Clock = std::chrono::steady_clock;
constexpr std::chrono::milliseconds kPollInterval{50};

class Team {
 public:
  Team(Index jobs, const Job& run, const Poll& poll) : jobs_(jobs), run_(run), poll_(poll) {}

  void run(int threads) {
    std::vector<std::thread> helpers;
    helpers.reserve(threads);
    try {
      for (int worker = 1; worker < threads; ++worker) helpers.emplace_back(&Team::help, this, worker);
    } catch (const std::exception&) {
      // The system has no more threads to give; those that started take all the jobs.
    }
    work(0, {[](void* team) { return static_cast<Team*>(team)->poll_if_due(); }, this});
    while (!wait_for(helpers.size())) poll_if_due();
    for (std::thread& helper : helpers) helper.join();
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  void work(int worker, const Interrupt& interrupt) {
    while (!interrupt.requested(interrupt.context)) {
      const Index job = next_++;
      if (job >= jobs_) return;
      run_(job, worker, interrupt);
    }
  }

  void help(int worker) {
    work(worker, {[](void* team) { return static_cast<Team*>(team)->stopped_.load(); }, this});
    const std::lock_guard<std::mutex> lock(mutex_);
    ++finished_;
    changed_.notify_one();
  }

  bool wait_for(std::size_t helpers) {
    std::unique_lock<std::mutex> lock(mutex_);
    return changed_.wait_for(lock, kPollInterval, [&] { return finished_ == helpers; });
  }

  // Whether to stop.
  bool poll_if_due() {
    if (!stopped_ && Clock::now() >= due_) {
      try {
        poll_();
      } catch (...) {
        failure_ = std::current_exception();
        stopped_ = true;
      }
      due_ = Clock::now() + kPollInterval;
    }
    return stopped_;
  }

  const Index jobs_;
  const Job& run_;
  const Poll& poll_;
  std::atomic<Index> next_{0};
  std::atomic<bool> stopped_{false};
  Clock::time_point due_ = Clock::now() + kPollInterval;
  std::exception_ptr failure_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::size_t finished_ = 0;
};

}  // namespace

void parallel_for(Index jobs, int threads, const Job& run, const Poll& poll) {
  Team(jobs, run, poll).run(static_cast<int>(greater(lesser(threads, jobs), 1)));
}

}  // namespace ntkit::cpu
