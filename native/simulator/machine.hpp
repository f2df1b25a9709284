// Everything that the simulated driver knows. One lock, taken by `call`, guards all of it.
#pragma once

#include <array>
#include <condition_variable>
#include <deque>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "abi.hpp"
#include "config.hpp"
#include "ledger.hpp"

namespace oakum::sim {

using Id = std::uint64_t;
struct Card;
struct Capture;

inline constexpr std::size_t kPage = 2 << 20;

struct Range {
  Address start;
  std::size_t size;
};

// What a stream is asked to do. With no `run` it only marks a point in the stream.
struct Task {
  std::function<void()> run = {};
  std::vector<Range> touches = {};
  bool slow = false;  // It may block, so it gets a thread and runs without the lock.
};

struct Work;
using WorkPtr = std::shared_ptr<Work>;

struct Work {
  Task task;
  Card* card = nullptr;
  Id stream = 0;
  bool blocking = false;
  std::vector<WorkPtr> after;
  Id gate = 0;  // Not 0 while a test holds it back.
  bool opens_when_awaited = false;
  bool started = false;
  bool done = false;
};

// For each stream of a capture, how many of its tasks come before some point.
using Progress = std::map<Id, std::size_t>;

struct StreamState {
  Card* card;
  Id id;
  bool blocking;  // It takes turns with the legacy stream.
  std::shared_ptr<Capture> capture = {};
  Progress progress = {};
};

struct EventState {
  Card* card;
  WorkPtr work = {};
  std::shared_ptr<Capture> capture = {};  // Set if it was last recorded in one.
  Progress progress = {};
};

struct GraphState {
  std::vector<Task> tasks;
  std::vector<std::shared_ptr<void>> user_objects;
  Card* card = nullptr;
};

struct UserObjectState {
  std::shared_ptr<void> life;  // Its last owner starts the user's destructor.
  std::uint64_t references;
};

struct Capture {
  Id id;
  Id thread;
  int mode;
  StreamState* origin;
  Graph graph;
  int status = kCaptureStatusActive;
  std::set<StreamState*> streams = {};
  Progress total = {};
};

// A visible GPU and its primary context, whose handle is this object's address. A context from cuCtxCreate
// is another Card with the same index.
struct Card {
  int index = 0;
  int slot = 0;
  bool active = false;
  Id context_id = 0;
  std::uint64_t references = 0;
  std::uint64_t contexts_made = 0;
  Result fault = kSuccess;
  std::uint64_t bytes = 0;
  std::uint64_t physical = 0;
  StreamState legacy{};
  std::map<Id, StreamState> per_thread;
  std::map<Id, WorkPtr> tails;  // The last work of each busy stream, destroyed ones too.
  std::set<std::string> libraries_started;
  std::set<const Card*> peers;  // The contexts whose plain allocations this one may use.
  MemoryPool default_pool = nullptr;
  MemoryPool current_pool = nullptr;
};

// What stream-ordered allocations come from. It takes the card's memory in chunks, and keeps some of it.
struct PoolState {
  Card* card;
  std::uint64_t threshold = 0;
  std::uint64_t reserved = 0;
  std::uint64_t reserved_high = 0;
  std::uint64_t used = 0;
  std::uint64_t used_high = 0;
  std::uint64_t leaving = 0;  // Freed, by streams that have not got that far yet.
  bool destroyed = false;
};

// Memory from cuMemCreate. It lives while a handle or a mapping refers to it.
struct Physical {
  Physical(Card& owner, std::size_t bytes, std::optional<std::size_t> ledger_row, bool in_host_memory);
  Physical(const Physical&) = delete;
  ~Physical();

  Card& card;
  std::size_t size;
  std::optional<std::size_t> row;  // Set if it can be shared.
  bool on_host;
  bool is_imported = false;
  Allocation handle = 0;
  std::uint64_t references = 0;  // To the handle.
  int file;
  std::uint64_t offset;
};

// Addresses that copies and kernels may use.
struct Region {
  enum Kind { kAllocation, kPinned, kMapping, kManaged, kOrdered };

  Kind kind;
  Card* card;
  std::size_t size;
  std::shared_ptr<Physical> physical = {};
  std::array<unsigned char, kMaxGpus + 1> access = {};  // Of a mapping, by GPU. The last is the host's.
  MemoryPool pool = nullptr;
  bool leaving = false;  // A stream will free it.
};

struct ModuleState {
  Card* card;
  std::string text;
};

struct FunctionState {
  Module module;
  Task (*prepare)(Card&, void** parameters);
};

struct LibraryHandle {
  std::string kind;
  Card* card;
  std::uint64_t bytes;
  void* stream = nullptr;
  std::map<std::string, int> modes = {};
};

struct PlannedFailure {
  std::string function;  // Empty for any.
  std::uint64_t calls_left;
  int error;
};

struct Machine {
  std::mutex mutex;
  std::condition_variable_any work_finished;
  bool started = false;
  bool forked = false;
  bool exiting = false;
  Id last_id = 0;

  std::map<std::string, std::uint64_t, std::less<>> calls;
  std::uint64_t driver_calls = 0;
  std::vector<PlannedFailure> failures;

  std::optional<Ledger> ledger;
  int process_state = kProcessStateRunning;
  bool checkpoint_has_failed = false;
  Result restore_failure = kSuccess;
  std::vector<Ledger::Row> saved_rows;

  std::deque<Card> cards;
  std::deque<Card> created_contexts;
  std::map<MemoryPool, PoolState> pools;
  std::uint64_t host_page_bytes = 0;

  std::map<Address, Region> regions;
  std::map<Address, std::size_t> reservations;
  std::map<Allocation, std::shared_ptr<Physical>> allocations;
  int pages_file = -1;  // Backs the physical memory that is not shareable.
  std::uint64_t pages_end = 0;

  std::list<WorkPtr> queued;  // In the order of submission, so each comes after all that it waits for.
  int waiters = 0;
  std::map<Stream, StreamState> streams;
  std::vector<Stream> spare_streams;
  std::map<Event, EventState> events;
  std::vector<std::shared_ptr<Capture>> captures;
  std::map<Graph, GraphState> graphs;
  std::map<GraphExec, GraphState> graph_execs;
  std::map<UserObject, UserObjectState> user_objects;
  std::uint64_t live_user_objects = 0;
  std::map<Module, ModuleState> modules;
  std::map<Function, FunctionState> functions;
  std::map<void*, LibraryHandle> library_handles;

  Id new_id() { return ++last_id; }

  // Handles look like pointers but are only keys, so a stale one is caught instead of followed.
  template <class Handle>
  Handle new_handle() {
    return reinterpret_cast<Handle>(0x51'0000'0000 + 16 * new_id());
  }
};

Machine& machine();

// It has no destructor, so that calls from other destructors can still be caught.
struct ThreadState {
  Id id = 0;
  const char* function = "";
  std::array<Card*, 64> contexts = {};
  std::size_t depth = 0;
  int capture_mode = kCaptureModeGlobal;
  bool null_is_per_thread = false;
  bool in_callback = false;
  bool ending = false;
};

ThreadState& this_thread();

}  // namespace oakum::sim
