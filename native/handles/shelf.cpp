#include "handles/shelf.hpp"

#include <utility>

#include "core/error.hpp"
#include "driver/gpu.hpp"

namespace oakum {
namespace {

std::map<int, std::size_t>& loans_by_device() {
  static auto* counts = new std::map<int, std::size_t>;
  return *counts;
}

std::uint64_t generation_of(int device) {
  const Gpu* gpu = Gpu::if_known(device);
  return gpu ? gpu->context.generation() : 0;
}

}  // namespace

std::vector<HandleShelf::Entry>& HandleShelf::idle_on(int device) {
  std::erase_if(idle_[device], [&, generation = generation_of(device)](const Entry& entry) {
    if (entry.generation != generation) dead_.push_back(entry.handle);
    return entry.generation != generation;
  });
  return idle_[device];
}

std::optional<HandleShelf::Loan> HandleShelf::lend(int device) {
  const std::lock_guard lock(registry_mutex());
  std::vector<Entry>& idle = idle_on(device);
  if (idle.empty()) return {};
  const Loan loan = lend_new(device, idle.back().handle);
  idle.pop_back();
  return loan;
}

HandleShelf::Loan HandleShelf::lend_new(int device, void* handle) {
  const std::lock_guard lock(registry_mutex());
  lent_[++serial_] = {handle, device, generation_of(device)};
  ++loans_by_device()[device];
  return {handle, serial_};
}

HandleShelf::Entry HandleShelf::end_loan(std::uint64_t serial) {
  const auto loan = lent_.extract(serial);
  if (!loan) refuse("This handle has already been returned.");
  --loans_by_device()[loan.mapped().device];
  return loan.mapped();
}

void HandleShelf::give_back(std::uint64_t serial) {
  const std::lock_guard lock(registry_mutex());
  const Entry entry = end_loan(serial);
  idle_[entry.device].push_back(entry);
}

std::vector<void*> HandleShelf::take_idle(int device) {
  const std::lock_guard lock(registry_mutex());
  std::vector<void*> handles;
  for (const Entry& entry : std::exchange(idle_on(device), {})) handles.push_back(entry.handle);
  return handles;
}

void HandleShelf::put_back(int device, const std::vector<void*>& handles) {
  for (void* handle : handles) give_back(lend_new(device, handle).serial);
}

std::vector<void*> HandleShelf::take_dead() {
  const std::lock_guard lock(registry_mutex());
  return std::exchange(dead_, {});
}

std::vector<int> HandleShelf::devices_with_idle() const {
  const std::lock_guard lock(registry_mutex());
  std::vector<int> devices;
  for (const auto& [device, idle] : idle_) {
    if (!idle.empty()) devices.push_back(device);
  }
  return devices;
}

std::size_t HandleShelf::on_loan(int device) {
  const std::lock_guard lock(registry_mutex());
  return loans_by_device()[device];
}

}  // namespace oakum
