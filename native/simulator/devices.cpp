// Starting the driver, and questions about GPUs that need no context.
#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "contexts.hpp"

namespace oakum::sim {
namespace {

// The slot that one item of CUDA_VISIBLE_DEVICES names: an index, or a prefix of one UUID. Else -1.
int named_slot(const std::string& item) {
  if (item.starts_with("GPU-") || item.starts_with("MIG-")) {
    int found = -1;
    for (int slot = 0; slot < config().gpus; ++slot) {
      if (!uuid_text(slot).starts_with(item)) continue;
      if (found >= 0) return -1;
      found = slot;
    }
    return found;
  }
  char* end = nullptr;
  long slot = std::strtol(item.c_str(), &end, 10);
  return end != item.c_str() && slot >= 0 && slot < config().gpus ? static_cast<int>(slot) : -1;
}

// The list ends at its first bad item.
std::vector<int> visible_slots() {
  std::vector<int> slots;
  const char* value = std::getenv("CUDA_VISIBLE_DEVICES");
  if (value == nullptr) {
    for (int slot = 0; slot < config().gpus; ++slot) slots.push_back(slot);
    return slots;
  }
  std::string list = value;
  for (std::size_t start = 0, end = 0; start < list.size(); start = end + 1) {
    end = std::min(list.find(',', start), list.size());
    int slot = named_slot(list.substr(start, end - start));
    if (slot < 0) break;
    require(std::find(slots.begin(), slots.end(), slot) == slots.end(), kInvalidDevice);
    slots.push_back(slot);
  }
  return slots;
}

void start_driver() {
  Machine& m = machine();
  require(!config().broken, kSystemDriverMismatch);
  std::vector<int> slots = visible_slots();
  require(!slots.empty(), kNoDevice);
  if (m.ledger.emplace(config().ledger).descriptor() < 0) {
    die("cannot open the ledger \"%s\": %s.", config().ledger.c_str(), std::strerror(errno));
  }
  for (int slot : slots) {
    Card& card = m.cards.emplace_back();
    card.index = static_cast<int>(m.cards.size()) - 1;
    card.slot = slot;
  }
  m.started = true;
  watch_exit();
}

int attribute_of(const Card& card, int attribute) {
  switch (attribute) {
    case kAttributeMultiprocessorCount:
    case kAttributeUnifiedAddressing:
    case kAttributeManagedMemory:
      return 1;
    case kAttributeMemoryPoolsSupported:
      return config().memory_pools;
    case kAttributeIntegrated:
      return config().integrated;
    case kAttributeHostNumaId:
      require(config().driver_version >= 12020);
      return 0;
    case kAttributePciBusId:
      return card.slot + 1;
    case kAttributeComputeCapabilityMajor:
      return kComputeMajor;
    case kAttributeComputeCapabilityMinor:
      return kComputeMinor;
    case kAttributeVirtualMemoryManagement:
    case kAttributePosixFileDescriptor:
      return config().virtual_memory;  // WSL says yes to descriptors too, and then refuses them.
    case kAttributeHostNumaVirtualMemoryManagementSupported:
      return config().has_host_pages();
    default:
      require(attribute > 0);
      return 0;  // For most attributes this means a feature that is absent.
  }
}

void get_uuid(Uuid* uuid, Device device) {
  require(uuid != nullptr);
  std::memcpy(uuid, uuid_bytes(card_at(device).slot).data(), sizeof *uuid);
}

}  // namespace

Card& card_at(Device device) {
  require(device >= 0 && static_cast<std::size_t>(device) < machine().cards.size(), kInvalidDevice);
  return machine().cards[device];
}

DRIVER_FUNCTION(2000, cuInit, unsigned flags) {
  auto body = [&] {
    require(flags == 0);
    if (!machine().started) start_driver();
  };
  return call(__func__, body, Stage::kAnyTime);
}

DRIVER_FUNCTION(2020, cuDriverGetVersion, int* version) {
  auto body = [&] {
    require(version != nullptr);
    *version = config().driver_version;
  };
  return call(__func__, body, Stage::kAnyTime);
}

DRIVER_FUNCTION(2000, cuDeviceGetCount, int* count) {
  return call(__func__, [&] {
    require(count != nullptr);
    *count = static_cast<int>(machine().cards.size());
  });
}

DRIVER_FUNCTION(2000, cuDeviceGet, Device* device, int index) {
  return call(__func__, [&] {
    require(device != nullptr);
    *device = card_at(index).index;
  });
}

DRIVER_FUNCTION(2000, cuDeviceGetName, char* name, int size, Device device) {
  return call(__func__, [&] {
    require(name != nullptr && size > 0);
    card_at(device);
    std::snprintf(name, size, "%s", kGpuName);
  });
}

DRIVER_FUNCTION(9020, cuDeviceGetUuid, Uuid* uuid, Device device) {
  return call(__func__, [&] { get_uuid(uuid, device); });
}

DRIVER_FUNCTION(11040, cuDeviceGetUuid_v2, Uuid* uuid, Device device) {
  return call(__func__, [&] { get_uuid(uuid, device); });
}

DRIVER_FUNCTION(3020, cuDeviceTotalMem_v2, std::size_t* bytes, Device device) {
  return call(__func__, [&] {
    require(bytes != nullptr);
    card_at(device);
    *bytes = config().memory;
  });
}

DRIVER_FUNCTION(4000, cuDeviceCanAccessPeer, int* can, Device device, Device peer) {
  return call(__func__, [&] {
    require(can != nullptr);
    *can = &card_at(device) != &card_at(peer);
  });
}

DRIVER_FUNCTION(2000, cuDeviceGetAttribute, int* value, int attribute, Device device) {
  return call(__func__, [&] {
    require(value != nullptr);
    *value = attribute_of(card_at(device), attribute);
  });
}

}  // namespace oakum::sim
