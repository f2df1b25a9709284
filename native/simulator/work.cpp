#include "work.hpp"

#include <algorithm>
#include <thread>

namespace oakum::sim {
namespace {

bool all_done(const std::vector<WorkPtr>& work) {
  return std::all_of(work.begin(), work.end(), [](const WorkPtr& one) { return one->done; });
}

void finish_work(Work& work) {
  work.done = true;
  work.task = {};
  work.after.clear();
  auto tail = work.card->tails.find(work.stream);
  if (tail != work.card->tails.end() && tail->second->done) work.card->tails.erase(tail);
}

// Takes `work` as far as it can go now, and says whether it is done.
bool step(const WorkPtr& work) {
  if (work->done) return true;
  if (work->card->fault == kSuccess) {
    if (work->started || work->gate != 0 || !all_done(work->after)) return false;
    work->started = true;
    if (work->task.slow) {
      run_outside(work->task.run, [work] {
        finish_work(*work);
        advance();
      });
      return false;
    }
    if (work->task.run) work->task.run();
  }
  finish_work(*work);
  return true;
}

WorkPtr start_work(WorkPtr work) {
  if (!step(work)) {
    machine().queued.push_back(work);
    if (work->stream != 0) work->card->tails[work->stream] = work;
  }
  if (work->card->fault != kSuccess) advance();
  return work;
}

WorkPtr new_work(StreamState& stream) {
  auto work = std::make_shared<Work>();
  work->card = stream.card;
  work->stream = stream.id;
  work->blocking = stream.blocking;
  work->after = work_ahead(stream);
  return work;
}

void open_awaited_gates(std::vector<WorkPtr> unvisited) {
  std::set<Work*> visited;
  while (!unvisited.empty()) {
    WorkPtr work = std::move(unvisited.back());
    unvisited.pop_back();
    if (!visited.insert(work.get()).second) continue;
    if (work->opens_when_awaited) work->gate = 0;
    unvisited.insert(unvisited.end(), work->after.begin(), work->after.end());
  }
  advance();
}

}  // namespace

WorkPtr submit(StreamState& stream, Task task, WorkPtr after) {
  WorkPtr work = new_work(stream);
  work->task = std::move(task);
  if (after != nullptr) work->after.push_back(std::move(after));
  return start_work(std::move(work));
}

WorkPtr join(Card& card, std::vector<WorkPtr> after) {
  auto work = std::make_shared<Work>();
  work->card = &card;
  work->after = std::move(after);
  return start_work(std::move(work));
}

Id submit_gate(StreamState& stream, bool opens_when_awaited) {
  WorkPtr work = new_work(stream);
  work->gate = machine().new_id();
  work->opens_when_awaited = opens_when_awaited;
  return start_work(std::move(work))->gate;
}

void open_gate(Id gate) {
  for (const WorkPtr& work : machine().queued) {
    if (gate == 0 || work->gate == gate) work->gate = 0;
  }
  advance();
}

std::vector<WorkPtr> work_ahead(const StreamState& stream) {
  Id legacy = stream.card->legacy.id;
  std::vector<WorkPtr> ahead;
  for (const auto& [id, tail] : stream.card->tails) {
    bool takes_turns = stream.blocking && tail->blocking && (id == legacy || stream.id == legacy);
    if (id == stream.id || takes_turns) ahead.push_back(tail);
  }
  return ahead;
}

std::vector<WorkPtr> all_work(const Card& card) {
  std::vector<WorkPtr> work;
  for (const auto& [id, tail] : card.tails) work.push_back(tail);
  return work;
}

void wait_for(const std::vector<WorkPtr>& work) {
  if (all_done(work)) return;
  Machine& m = machine();
  open_awaited_gates(work);
  ++m.waiters;
  while (!all_done(work)) m.work_finished.wait(m.mutex);
  --m.waiters;
}

void advance() {
  // A pass can end in a fault, which drops work that the pass had already gone by.
  while (machine().queued.remove_if(step) != 0) machine().work_finished.notify_all();
}

void run_outside(std::function<void()> callback, std::function<void()> finish) {
  std::thread([callback = std::move(callback), finish = std::move(finish)] {
    this_thread().in_callback = true;
    callback();
    std::lock_guard lock(machine().mutex);
    finish();
  }).detach();
}

void check_idle(Range range) {
  for (const WorkPtr& work : machine().queued) {
    for (Range touched : work->task.touches) {
      if (touched.start < range.start + range.size && range.start < touched.start + touched.size) {
        misuse("queued work on GPU %d still uses the %zu bytes at %#llx", work->card->index, touched.size,
               touched.start);
      }
    }
  }
}

}  // namespace oakum::sim
