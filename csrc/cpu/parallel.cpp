#include "cpu/parallel.h"

#include <atomic>
#include <chrono>
#include <exception>
#include <thread>

#include "cpu/threads.h"

namespace ntkit::cpu {
namespace {

using Clock = std::chrono::steady_clock;
constexpr std::chrono::milliseconds kPollInterval{50}, kPatience{1};

class Team {
 public:
  Team(Index jobs, const Job& run, const Poll& poll) : jobs_(jobs), run_(run), poll_(poll) {}

  void run(int threads) {
    run_together(threads, [](void* team) { static_cast<Team*>(team)->join_in(); }, this);
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  void join_in() { std::this_thread::get_id() == caller_ ? lead() : help(); }

  void lead() {
    work(0, {[](void* team) { return static_cast<Team*>(team)->poll_if_due(); }, this});
    // Go on polling while a helper is in a long job. Falling asleep would slow a short one.
    const Clock::time_point drowsy = Clock::now() + kPatience;
    while (busy_ > 0) {
      if (Clock::now() < drowsy) {
        std::this_thread::yield();
      } else {
        std::this_thread::sleep_for(kPatience);
      }
      poll_if_due();
    }
  }

  void help() {
    ++busy_;
    work(++helpers_, {[](void* team) { return static_cast<Team*>(team)->stopped_.load(); }, this});
    --busy_;
  }

  void work(int worker, const Interrupt& interrupt) {
    while (!interrupt.requested(interrupt.context)) {
      const Index job = next_++;
      if (job >= jobs_) return;
      run_(job, worker, interrupt);
    }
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
  const std::thread::id caller_ = std::this_thread::get_id();
  std::atomic<int> helpers_{0}, busy_{0};
};

}  // namespace

void parallel_for(Index jobs, int threads, const Job& run, const Poll& poll) {
  Team(jobs, run, poll).run(static_cast<int>(greater(lesser(threads, jobs), 1)));
}

}  // namespace ntkit::cpu
