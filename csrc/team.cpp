#include "team.h"

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <exception>
#include <mutex>
#include <system_error>

#if !defined(_WIN32)
#include <pthread.h>
#endif

namespace surefoot {
namespace {

constexpr std::chrono::milliseconds kPollInterval{50};

// Waking a thread takes as long as a small search does (50 to 100 us on a virtual Zen 5), so one
// that expects work or a result stays awake for so long first.
constexpr std::chrono::microseconds kAwake{200};

template <class Ready>
void await_briefly(Ready ready) {
  const auto deadline = std::chrono::steady_clock::now() + kAwake;
  while (!ready() && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
}

struct Job {
  std::function<void()> work;
  int wanted;                  // helpers that may still join
  std::atomic<int> active{0};  // helpers at work
  std::condition_variable finished;
};

// Threads that sleep until there is a job. Concurrent calls share them, and never wait for one to
// come free, because each caller works on its own job.
class Pool {
 public:
  // The pool is never destroyed, as its threads outlive every caller. A forked child has none of
  // those threads, and perhaps a locked mutex, so it starts a new pool.
  static Pool& shared() {
    static Pool* pool = [] {
#if !defined(_WIN32)
      pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
#endif
      return new Pool;
    }();
    return *pool;
  }

  void offer(Job& job) {
    const int wanted = job.wanted;
    {
      std::lock_guard<std::mutex> lock(mutex_);
      try {
        for (; size_ < wanted; ++size_) std::thread([this] { serve(); }).detach();
      } catch (const std::system_error&) {
        // At the system's limit on threads, those that exist do the work.
      }
      jobs_.push_back(&job);
      any_job_ = true;
    }
    for (int i = 0; i < wanted; ++i) offered_.notify_one();
  }

  // Lets no more helpers join, and waits for those at work.
  void withdraw(Job& job, const std::function<void()>& while_waiting) {
    std::unique_lock<std::mutex> lock(mutex_);
    jobs_.erase(std::remove(jobs_.begin(), jobs_.end(), &job), jobs_.end());
    any_job_ = !jobs_.empty();
    lock.unlock();
    await_briefly([&] { return job.active == 0; });
    lock.lock();  // the last helper holds it until it is done with the job
    while (!job.finished.wait_for(lock, kPollInterval, [&] { return job.active == 0; })) {
      lock.unlock();
      while_waiting();
      lock.lock();
    }
  }

 private:
  void serve() {
    std::unique_lock<std::mutex> lock(mutex_);
    for (;;) {
      lock.unlock();
      await_briefly([this] { return any_job_.load(); });
      lock.lock();
      offered_.wait(lock, [this] { return !jobs_.empty(); });
      Job& job = *jobs_.front();
      ++job.active;
      if (--job.wanted == 0) jobs_.pop_front();
      any_job_ = !jobs_.empty();
      lock.unlock();
      job.work();
      lock.lock();
      if (--job.active == 0) job.finished.notify_one();
    }
  }

  std::mutex mutex_;
  std::condition_variable offered_;
  std::deque<Job*> jobs_;
  std::atomic<bool> any_job_{false};
  int size_ = 0;
};

}  // namespace

Team::Team(int threads, std::function<bool()> interrupted)
    : threads_(std::max(1, threads)), interrupted_(std::move(interrupted)) {}

bool Team::stopped() {
  if (!stopped_ && std::this_thread::get_id() == caller_) {
    const auto now = Clock::now();
    if (now - polled_ >= kPollInterval) {
      polled_ = now;
      if (interrupted_ && interrupted_()) stopped_ = true;
    }
  }
  return stopped_;
}

void Team::run(int64_t count, const std::function<void(int64_t)>& task) {
  std::atomic<int64_t> next{0};
  std::mutex failure_mutex;
  std::exception_ptr failure;
  const auto work = [&] {
    try {
      for (int64_t i; !stopped() && (i = next++) < count;) task(i);
    } catch (...) {
      std::lock_guard<std::mutex> lock(failure_mutex);
      failure = std::current_exception();
      stopped_ = true;
    }
  };
  const int helpers = int(std::min<int64_t>(threads_, count)) - 1;
  if (helpers > 0) {
    Job job{work, helpers, {0}, {}};
    Pool::shared().offer(job);
    work();
    Pool::shared().withdraw(job, [this] { stopped(); });
  } else {
    work();
  }
  if (failure) std::rethrow_exception(failure);
  if (stopped_) throw Interrupted{};
}

}  // namespace surefoot
