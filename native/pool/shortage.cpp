// Says why a request could not be served, and what to do.
#include "neighbours/shortage.hpp"
#include "core/error.hpp"
#include "pool/pool.hpp"

namespace oakum {

void Pool::fail_for_memory(std::size_t size) {
  forget_shortage();  // It was of one extent.
  std::unique_lock lock(supply_.mutex);
  const std::size_t limit = supply_.limit(), total = backend_->total;
  const std::size_t rounded = size > total                ? size
                              : kind_ == PoolKind::kPaged ? round_up(size, backend_->page)
                                                          : size_class(kind_, supply_.settings, size);
  lock.unlock();
  const std::size_t spill = keeper ? keeper->spill_budget() : 0, most = std::min(limit, total) + spill;
  const std::string what = join("Cannot allocate ", format_size(size),
                                is_pinned() ? " of pinned host memory" : "", " on ", device_name(device));

  if (rounded > most) {
    const std::string rounding = size > most ? "" : join(", rounded up to ", format_size(rounded));
    const std::string spilling = spill ? join(", and ", format_size(spill), " may spill") : "";
    if (limit < total) {
      fail(OAKUM_TOO_LARGE, device, what, rounding, ": its limit is ", format_size(limit), spilling,
           ". Ask for less, or raise the limit.");
    }
    fail(OAKUM_TOO_LARGE, device, what, rounding, ": it has ", format_size(total), " in all", spilling,
         ". Ask for less.");
  }

  const Figures now = figures();
  const std::size_t free = backend_->free_bytes();
  const std::size_t own_room = excess(limit, now.used + now.cached),
                    room = std::min(own_room, backend_->headroom());
  const bool limited = room < free;
  if (keeper && rounded <= room + now.cached && timeline_.can_wait())
    note_shortage(gpu->context, std::max(excess(rounded, now.cached), backend_->page));
  fail(OAKUM_OUT_OF_MEMORY, device, what, ": ", format_size(now.used), " is in use",
       limited ? join(" under a limit of ", format_size(limit))
               : join(" in the pool, and ", format_size(free), " of ", format_size(total), " is free"),
       limited && room < own_room && !spill ? join(", of which others hold ", format_size(own_room - room))
                                            : "",
       now.cached ? join(", with ", format_size(now.cached), " cached that cannot serve it") : "",
       timeline_.can_wait() ? "" : " while a CUDA graph is being captured",
       spill ? join(", and the ", format_size(spill), " that may spill has no room for it") : "",
       limited ? ". Free some memory, or raise the limit." : ". Free some memory, or ask for less.");
}

}  // namespace oakum
