// The graph captures in progress on a GPU, as far as Oakum has met them, and the lives of their graphs.
//
// The driver cannot list captures, and a stream's handle may be dead by the time we would ask again. So a
// stream of our own, the witness, joins each capture without adding work, and tells when it has ended.
#pragma once

#include <memory>
#include <thread>
#include <vector>

#include "driver/context.hpp"

namespace oakum {

// True once the graph, its copies and its executables are destroyed and their launches have finished.
using GraphGone = std::shared_ptr<const std::atomic<bool>>;

// Names a sequence of work: a stream, or one stream's part in one capture. Unlike handles, never reused.
using StreamKey = std::uint64_t;
inline constexpr StreamKey kLegacyKey = ~StreamKey{0};
inline constexpr StreamKey kNoKey = kLegacyKey - 1;
// For blocks that any stream may use at once, because each was only freed when all work had finished.
inline constexpr StreamKey kQuietKey = kLegacyKey - 2;

struct StreamIdentity {
  StreamKey key = kLegacyKey;
  cu::Stream handle = nullptr;  // Only to compare.
  GraphGone graph;              // Set during a capture.
};

inline bool is_legacy(const void* stream) {
  return reinterpret_cast<std::uintptr_t>(stream) <= cu::kStreamLegacy;
}
inline bool is_per_thread(const void* stream) {
  return reinterpret_cast<std::uintptr_t>(stream) == cu::kStreamPerThread;
}

// Every method needs a Context::Scope.
class Captures {
 public:
  enum class Whose { kNobodys, kAnotherThreads, kThisThreads };

  explicit Captures(Context& context) : context_(context) {}

  // Checks that the stream belongs to this GPU, and takes note of its capture if it is in one.
  StreamIdentity identify(cu::Stream stream);

  // Between these calls this thread counts as capturing, so no fence can slip in as a capture begins.
  void expect();
  void stop_expecting(std::thread::id thread = std::this_thread::get_id());

  // Whose capture is in progress. While `lock` is held, no expected one can begin.
  Whose in_progress(std::unique_lock<std::mutex>& lock);
  Whose in_progress();

  // The graphs in the making that may use a block of `stream` which is freed now. Any of them may, if the
  // block is older than they are. If not, only those being captured by this thread or from that stream.
  std::vector<GraphGone> graphs_using(cu::Stream stream, bool is_older);
  // How many captures have been met. Needs no Scope.
  std::uint64_t count() const { return count_; }

 private:
  struct Capture {
    cu::Api::Id id;
    std::uint64_t generation;
    cu::Stream witness;
    GraphGone graph;
    std::vector<StreamIdentity> streams;
    std::vector<std::thread::id> threads;
  };

  Capture join_capture(cu::Stream stream, cu::Api::Id id, cu::Graph graph);
  void forget_ended();

  Context& context_;
  std::mutex mutex_;
  std::vector<Capture> captures_;
  std::vector<std::thread::id> expected_;
  std::atomic<std::uint64_t> count_{0};
  StreamKey next_key_ = StreamKey{1} << 63;  // Clear of the driver's stream ids, which count from 1.
};

}  // namespace oakum
