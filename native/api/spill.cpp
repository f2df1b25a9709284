#include "api/spill.hpp"

#include "core/error.hpp"
#include "core/notices.hpp"

namespace oakum {

Spill::Spill(Pool& main, Meter& meter)
    : main_(main),
      backend_(*new SpillBackend(main.gpu->context, meter)),
      pool(main.device, std::unique_ptr<Backend>(&backend_), main.gpu) {
  // Host pages are slow to make, so idle ones are always used first.
  pool.adopt({.pool = PoolKind::kPaged, .limit{}, .reserve = Amount{0, 100}, .spill{}});
}

bool Spill::make_way(std::size_t size) {
  const Pool::Figures own = pool.figures();
  const std::size_t gpu_pages = excess(own.used + own.cached, backend_.on_host);
  const std::size_t within_reach = gpu_pages + main_.figures().cached + backend_.on_gpu();
  return own.cached > 0 && own.used + size <= within_reach && pool.empty_cache() > 0;
}

std::optional<oakum_block> Spill::allocate(std::size_t size, const StreamIdentity& stream) {
  const std::size_t before = backend_.on_host;
  const std::size_t cached = pool.figures().cached;
  if (size > cached + main_.figures().cached + backend_.free_bytes()) return {};
  if (size > cached) main_.empty_cache();  // Its idle pages are better than the host's.
  std::optional<oakum_block> block = pool.allocate_if_possible(size, stream);
  if (!block && main_.empty_cache() > 0) block = pool.allocate_if_possible(size, stream);
  if (const std::size_t added = excess(backend_.on_host, before); block && added) {
    post_notice("spill", pool.device, added,
                join(device_name(pool.device), " is full, so ", format_size(added),
                     " of host memory now stands in for its own. Work on it is much slower."));
  }
  return block;
}

}  // namespace oakum
