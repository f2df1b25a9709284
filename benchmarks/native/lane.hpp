// The one timed loop, and the C functions through which lanes.py drives it.
//
// Each adapter defines `Allocator` and then includes this file, so that every allocator is called directly
// from the same loop. An `Allocator` serves one stream, and has:
//
//   Block                        what a caller must keep; `ptr` is null in an empty one
//   allocate(block, size)        false when out of memory; any other failure throws
//   free(block)
//   static start()               once in a process
//   static reserve(free_bytes)   for pools that take their memory in advance; false when out of memory
//   static release()             gives everything back to the driver; no block is live
#pragma once

#include <sched.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <exception>
#include <string>
#include <vector>

namespace {

// Frees the slot's block if it has one, then allocates `size` bytes there unless that is 0.
struct Step {
  uint64_t slot, size;
};

struct Lane {
  Allocator allocator;
  std::vector<Allocator::Block> blocks;
};

enum Status : int { kOk, kOutOfMemory, kFailed };

constexpr size_t kStepsPerClockRead = 256;
constexpr size_t kPrefetchDistance = 16;

thread_local std::string last_error;

template <typename Body>
Status guarded(Body body) {
  try {
    return body() ? kOk : kOutOfMemory;
  } catch (const std::exception& error) {
    last_error = error.what();
    return kFailed;
  }
}

// Returns the index of the step that ran out of memory, or `end`.
size_t run_steps(Lane& lane, const Step* steps, size_t begin, size_t end, size_t count) {
  Allocator::Block* blocks = lane.blocks.data();
  for (size_t i = begin; i < end; ++i) {
    // A cache miss in the harness's own array is not the allocator's cost.
    if (i + kPrefetchDistance < count) {
      const auto* ahead = &blocks[steps[i + kPrefetchDistance].slot];
      __builtin_prefetch(ahead);
      __builtin_prefetch(reinterpret_cast<const char*>(ahead + 1) - 1);
    }
    Allocator::Block& block = blocks[steps[i].slot];
    if (block.ptr) lane.allocator.free(block);
    if (steps[i].size == 0) {
      block.ptr = nullptr;
    } else if (!lane.allocator.allocate(block, steps[i].size)) {
      block.ptr = nullptr;
      return i;
    }
  }
  return end;
}

// Python's barriers wake threads too far apart for a pass of a few milliseconds to overlap.
void wait_for(unsigned threads) {
  static std::atomic<unsigned> arrived, round;
  const unsigned mine = round;
  if (++arrived == threads) {
    arrived = 0;
    ++round;
  }
  while (round == mine) sched_yield();
}

}  // namespace

extern "C" {

const char* bench_error() { return last_error.c_str(); }

int bench_start() {
  return guarded([] { return Allocator::start(), true; });
}

int bench_reserve(size_t free_bytes) {
  return guarded([&] { return Allocator::reserve(free_bytes); });
}

int bench_release() {
  return guarded([] { return Allocator::release(), true; });
}

// A lane and its stream last as long as the process.
int bench_open(void** lane, void* stream, size_t slots) {
  return guarded([&] { return *lane = new Lane{Allocator(stream), std::vector<Allocator::Block>(slots)}; });
}

// Starts once `threads` callers have arrived, and stops early after `budget` seconds.
int bench_run(void* lane, const Step* steps, size_t count, double budget, unsigned threads, size_t* done,
              double* seconds) {
  using Clock = std::chrono::steady_clock;
  wait_for(threads);
  return guarded([&] {
    const auto start = Clock::now();
    for (*done = 0, *seconds = 0; *done < count && *seconds < budget;) {
      const size_t end = count - *done > kStepsPerClockRead ? *done + kStepsPerClockRead : count;
      *done = run_steps(*static_cast<Lane*>(lane), steps, *done, end, count);
      *seconds = std::chrono::duration<double>(Clock::now() - start).count();
      if (*done < end) return false;
    }
    return true;
  });
}
}
