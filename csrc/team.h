// Runs one call's tasks on the calling thread and a shared pool, and stops them on request.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <thread>

namespace surefoot {

struct Interrupted {};

class Team {
 public:
  // `interrupted` is polled on the calling thread only, about 20 times a second.
  Team(int threads, std::function<bool()> interrupted);

  int threads() const { return threads_; }

  // Calls task(0) ... task(count - 1) and waits. Rethrows a task's exception; throws Interrupted.
  void run(int64_t count, const std::function<void(int64_t)>& task);

  // A long task asks this every millisecond or so, and returns when it is true.
  bool stopped();

 private:
  using Clock = std::chrono::steady_clock;

  const int threads_;
  const std::function<bool()> interrupted_;
  const std::thread::id caller_ = std::this_thread::get_id();
  Clock::time_point polled_ = Clock::now();
  std::atomic<bool> stopped_{false};
};

}  // namespace surefoot
