#include "api/watcher.hpp"

#include <poll.h>
#include <pthread.h>
#include <signal.h>

#include <map>
#include <set>

#include "api/leaving.hpp"
#include "api/pools.hpp"
#include "api/presence.hpp"
#include "core/clock.hpp"
#include "core/error.hpp"
#include "core/notices.hpp"
#include "neighbours/waiting.hpp"

namespace oakum {
namespace {

using neighbours::Message;

// A cleaner of temporary files may have removed the entry.
constexpr double kRefreshSeconds = 2;
constexpr double kLongestTick = 0.1, kShortestTick = 0.001;
// A program that is busy would only fill its caches again.
constexpr double kQuietForTrim = 0.1, kTrimWait = 0.2;

std::atomic<bool> is_started{false};
std::atomic<unsigned> trims{0};

class Watcher {
 public:
  void run() {
    for (double published_at = 0; !driver_is_closed();) {
      const std::vector<Message> messages = presence_.listing.receive();
      try {
        if (!messages.empty()) neighbours::expect_claims();
        observe();
        obey(messages);
        if (!messages.empty() || seconds_now() > published_at + kRefreshSeconds) {
          presence_.publish(!messages.empty());
          published_at = seconds_now();
        }
      } catch (const std::exception&) {  // The GPU is in use after all, or its context is dead.
        presence_.note_work();
      }
      const std::optional<double> idle = idle_setting();
      const double tick = idle ? std::clamp(*idle / 4, kShortestTick, kLongestTick) : kRefreshSeconds;
      pollfd readable{presence_.listing.pipe(), POLLIN, 0};
      poll(&readable, 1, static_cast<int>(tick * 1000));
    }
  }

 private:
  void observe() {
    const bool has_worked = take_work_marks();
    if (has_worked) {
      fences_.clear();
      is_drained_ = has_tried_ = false;
    }
    // A worker's supervisor knows when it is busy.
    if (!has_worked && !is_drained_) is_drained_ = is_worker_ || !idle_setting() || has_finished();
    if (has_worked || !is_drained_) presence_.note_work();
  }

  bool has_finished() {
    const Inquiry present;
    bool is_done = captures_under_way == 0;
    for (int index = 0; present && index < kMaxGpus; ++index) {
      Gpu* gpu = Gpu::if_active(index);
      if (!gpu) continue;
      const Context::Scope scope(gpu->context);
      Timeline& timeline = gpu->timeline;
      const Stamp stamp = fences_.try_emplace(index, timeline.now()).first->second;
      timeline.poll();
      is_done &=
          timeline.can_wait() && (timeline.can_poll() ? timeline.has_passed(stamp) : timeline.wait(stamp));
    }
    return is_done;
  }

  void obey(const std::vector<Message>& messages) {
    const std::optional<double> idle = idle_setting();
    if (!idle || is_away() || !is_drained_) return;
    const auto find = [&](Message::Verb verb) { return std::ranges::find(messages, verb, &Message::verb); };
    const double quiet = presence_.quiet_seconds();
    if (quiet >= kQuietForTrim && find(Message::kTrim) != messages.end()) trim();
    if (is_worker_) return;
    // A request that is older than the last work may have been met since.
    if (const auto asked = find(Message::kLeave); asked != messages.end() && quiet >= kQuietForTrim) {
      leave({"neighbour", true, asked->sender.str()});
    } else if (quiet >= *idle && !has_tried_) {
      trim();
      leave({"idle", true});
    }
  }

  void trim() {
    const unsigned before = trims;
    // A thread that waits for room may hold its allocator's lock.
    if (!neighbours::Waiting::any() && post_event("trim", "idle", kNoParticularDevice, 0, "")) {
      for (const double deadline = seconds_now() + kTrimWait; trims == before && seconds_now() < deadline;) {
        pause_for(0.0005);
      }
    }
    for (int index = 0; index < kMaxGpus; ++index) empty_cache(index);
  }

  void leave(const Departure& departure) {
    const std::string obstacle = leave_card(departure).obstacle;
    has_tried_ = !obstacle.empty();
    // Figures change from one try to the next, and the reason is the same.
    if (has_tried_ && told_.insert(obstacle.substr(0, obstacle.find_first_of("0123456789"))).second)
      post_notice("stay", kNoParticularDevice, 0,
                  join("This process stays on the card because ", obstacle, "."));
  }

  Presence& presence_ = Presence::own();
  const bool is_worker_ = neighbours::identity().is_worker;
  std::map<int, Stamp> fences_;
  bool is_drained_ = false, has_tried_ = false;
  std::set<std::string> told_;
};

void start_watcher() {
  const std::string problem = neighbours::folder_problem();
  if (!problem.empty() && (idle_setting() || std::getenv("OAKUM_NEIGHBOURS")))
    post_notice("no_neighbours", kNoParticularDevice, 0,
                join("This process has no neighbours: ", problem, "."));
  neighbours::read_entries();  // So that the files of killed processes do not pile up.
  std::atexit([] { Presence::own().listing.withdraw(); });

  // Signals are for the program's own threads.
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  pthread_t thread;
  const auto run = [](void*) -> void* { return Watcher().run(), nullptr; };
  if (pthread_create(&thread, nullptr, run, nullptr) == 0) {
    pthread_setname_np(thread, "oakum-watcher");
    pthread_detach(thread);
  } else {
    post_notice("stay", kNoParticularDevice, 0,
                "This process stays on the card because it can start no thread.");
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

}  // namespace

void join_neighbours(int gpu) {
  static std::atomic<bool> has_joined[kMaxGpus];
  if (has_joined[gpu].load(std::memory_order_relaxed) || has_joined[gpu].exchange(true)) return;
  Presence::own().publish(false);
  neighbours::expect_claims();
  if (!is_started.exchange(true)) start_watcher();
}

void nudge_watcher() {
  if (is_started && !forked_from_driver()) neighbours::send(Presence::own().listing.id, {});
}

void note_trimmed() { ++trims; }

}  // namespace oakum
