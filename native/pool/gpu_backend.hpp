// A GPU's memory, as far as its meter allows, and host pages that stand in for it.
#pragma once

#include <set>

#include "pool/backend.hpp"
#include "pool/meter.hpp"

namespace oakum {

class GpuBackend : public Backend {
 public:
  GpuBackend(Context& context, Meter& meter);

  std::size_t free_bytes() override;
  std::size_t reclaimable(std::size_t free) override;
  std::size_t headroom() override { return meter_.room(); }
  std::optional<std::uintptr_t> allocate(std::size_t size) override;
  void free(Range range) override;
  void forget(std::size_t size) override { meter_.refund_pool(size); }
  std::optional<std::uintptr_t> reserve(std::size_t size) override;
  void unreserve(Range range) override;
  std::optional<Physical> create(std::size_t size) override;
  void release(Physical memory, std::size_t size) override;
  bool map(Range range, Physical memory) override;
  void unmap(Range range) override;
  bool add_peer(int device) override { return peers_.insert(device).second; }
  void open_to_peers(Range range) override;

 protected:
  bool fitted(cu::Result result, const char* call);

  Context& context_;
  const cu::Api& api_;
  cu::AllocationProperties properties_{};

 private:
  template <typename Call>
  bool metered(std::size_t size, const char* name, Call call);

  Meter& meter_;
  bool is_integrated_ = false;
  std::set<int> peers_;
};

// Gives the GPU's own pages while there are any, and then the host's, up to a budget.
class SpillBackend final : public GpuBackend {
 public:
  SpillBackend(Context& context, Meter& meter);

  // Whether the driver will make host pages for this GPU. Makes no context.
  static bool is_possible(Context& context);

  std::size_t free_bytes() override { return on_gpu() + excess(budget, on_host); }
  std::size_t reclaimable(std::size_t) override { return 0; }
  std::size_t headroom() override { return kUnlimited; }
  std::size_t shorten(std::size_t size) override;
  std::optional<Physical> create(std::size_t size) override;
  void release(Physical memory, std::size_t size) override;

  // How much more of the GPU's own memory there is to be had.
  std::size_t on_gpu() {
    return round_down(std::min(GpuBackend::free_bytes(), GpuBackend::headroom()), page);
  }

  std::atomic<std::size_t> budget{0}, on_host{0};

 private:
  const cu::AllocationProperties host_properties_;
  std::set<Physical> host_pages_;
};

}  // namespace oakum
