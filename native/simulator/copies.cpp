// Copies and memsets.
#include <algorithm>
#include <cstring>

#include "contexts.hpp"
#include "memory.hpp"
#include "streams.hpp"
#include "work.hpp"

namespace oakum::sim {
namespace {

// The GPU whose memory `address` is in. Null for host memory, pinned or not.
const Card* card_holding(Address address) {
  auto* found = region_at(address);
  return found != nullptr && found->second.kind != Region::kPinned ? found->second.card : nullptr;
}

bool is_granted(const Card& card, const Region& region) {
  if (region.kind == Region::kAllocation) return card.peers.contains(region.card);
  return region.kind == Region::kManaged || region.access[card.index] != kAccessNone;
}

void require_own(const Card& card, Range range, int access) {
  const Card* owner = card_holding(range.start);
  if (owner != nullptr && !is_granted(card, region_at(range.start)->second))
    check_not_foreign(*owner, "the memory");
  require(can_access(card, range, access));
}

bool is_pinned(const Card& card, Range range) {
  if (region_at(range.start) == nullptr) return false;
  require(card_holding(range.start) == nullptr && can_access(card, range, kAccessRead));
  return true;
}

Task move_bytes(Address to, Address from, std::size_t size, std::vector<Range> touches) {
  return {[=] { std::memmove(pointer_to(to), pointer_to(from), size); }, std::move(touches)};
}

void enqueue_and_wait(StreamState& stream, Task task) {
  if (WorkPtr work = enqueue(stream, std::move(task))) {
    wait_for({work});
    require_healthy(*work->card);
  }
}

void copy_to_device(Address to, const void* from, std::size_t size, Stream handle, bool wait) {
  StreamState& stream = stream_for_work(handle);
  if (size == 0) return;
  require(from != nullptr);
  require_own(*stream.card, {to, size}, kAccessReadWrite);
  Task task = move_bytes(to, address_of(from), size, {{to, size}});
  if (is_pinned(*stream.card, {address_of(from), size})) {
    task.touches.push_back({address_of(from), size});
  } else if (!wait && stream.capture == nullptr && !work_ahead(stream).empty()) {
    // Pageable memory is read before the call returns, so the caller may reuse it.
    task.run = [to, staged = std::string(static_cast<const char*>(from), size)] {
      std::memcpy(pointer_to(to), staged.data(), staged.size());
    };
  }
  if (wait) return enqueue_and_wait(stream, std::move(task));
  enqueue(stream, std::move(task));
}

// A copy into pageable memory always waits.
void copy_to_host(void* to, Address from, std::size_t size, Stream handle, bool wait) {
  StreamState& stream = stream_for_work(handle);
  if (size == 0) return;
  require(to != nullptr);
  require_own(*stream.card, {from, size}, kAccessRead);
  Task task = move_bytes(address_of(to), from, size, {{from, size}});
  bool pinned = is_pinned(*stream.card, {address_of(to), size});
  if (pinned) task.touches.push_back({address_of(to), size});
  if (wait || !pinned) return enqueue_and_wait(stream, std::move(task));
  enqueue(stream, std::move(task));
}

// One end may be on another GPU.
void copy_on_device(Address to, Address from, std::size_t size, Stream handle) {
  StreamState& stream = stream_for_work(handle);
  if (size == 0) return;
  Card& card = *stream.card;
  if (card_holding(from) != &card) require_own(card, {to, size}, kAccessReadWrite);
  require(can_access(card, {to, size}, kAccessReadWrite) && can_access(card, {from, size}, kAccessRead));
  enqueue(stream, move_bytes(to, from, size, {{to, size}, {from, size}}));
}

template <class Value>
void fill_device(Address to, Value value, std::size_t count, Stream handle) {
  StreamState& stream = stream_for_work(handle);
  if (count == 0) return;
  require(to % sizeof value == 0 && count <= SIZE_MAX / sizeof value);
  Range range{to, count * sizeof value};
  require_own(*stream.card, range, kAccessReadWrite);
  enqueue(stream, {[=] { std::fill_n(static_cast<Value*>(pointer_to(to)), count, value); }, {range}});
}

}  // namespace

DRIVER_FUNCTION(3020, cuMemcpyHtoD_v2, Address to, const void* from, std::size_t size) {
  return call(__func__, [&] { copy_to_device(to, from, size, nullptr, true); });
}

DRIVER_FUNCTION(3020, cuMemcpyHtoDAsync_v2, Address to, const void* from, std::size_t size, Stream stream) {
  return call(__func__, [&] { copy_to_device(to, from, size, stream, false); });
}

DRIVER_FUNCTION(3020, cuMemcpyDtoH_v2, void* to, Address from, std::size_t size) {
  return call(__func__, [&] { copy_to_host(to, from, size, nullptr, true); });
}

DRIVER_FUNCTION(3020, cuMemcpyDtoHAsync_v2, void* to, Address from, std::size_t size, Stream stream) {
  return call(__func__, [&] { copy_to_host(to, from, size, stream, false); });
}

DRIVER_FUNCTION(3020, cuMemcpyDtoD_v2, Address to, Address from, std::size_t size) {
  return call(__func__, [&] { copy_on_device(to, from, size, nullptr); });
}

DRIVER_FUNCTION(3020, cuMemcpyDtoDAsync_v2, Address to, Address from, std::size_t size, Stream stream) {
  return call(__func__, [&] { copy_on_device(to, from, size, stream); });
}

DRIVER_FUNCTION(3020, cuMemsetD8_v2, Address to, unsigned char value, std::size_t count) {
  return call(__func__, [&] { fill_device(to, value, count, nullptr); });
}

DRIVER_FUNCTION(3020, cuMemsetD8Async, Address to, unsigned char value, std::size_t count, Stream stream) {
  return call(__func__, [&] { fill_device(to, value, count, stream); });
}

DRIVER_FUNCTION(3020, cuMemsetD32_v2, Address to, unsigned value, std::size_t count) {
  return call(__func__, [&] { fill_device(to, value, count, nullptr); });
}

DRIVER_FUNCTION(3020, cuMemsetD32Async, Address to, unsigned value, std::size_t count, Stream stream) {
  return call(__func__, [&] { fill_device(to, value, count, stream); });
}

}  // namespace oakum::sim
