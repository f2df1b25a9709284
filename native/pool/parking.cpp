// The pool's part in sleep: its blocks stay as they are, while the memory behind them goes and comes back.
#include "core/error.hpp"
#include "pool/pool.hpp"

namespace oakum {

std::vector<Range> Extents::ranges() const {
  std::vector<Range> all;
  for (const auto& [address, extent] : mapped_) all.push_back({address, extent.size});
  return all;
}

void Extents::park() {
  parked_ = true;
  release_spares();
  for (auto& [address, extent] : mapped_) {
    if (!extent.present) continue;
    backend_.unmap({address, extent.size});
    extent.present = false;
    backend_.release(extent.memory, extent.size);
  }
}

void Extents::drop_idle() {
  Claims idle;
  claim_idle(idle, kUnlimited, true, nullptr);
  for (Claims::Piece& piece : idle.pieces) {
    if (mapped_.at(piece.block->address).present) continue;
    supply_.held -= piece.block->size;
    forget(piece);
  }
}

bool Extents::bring_back() {
  for (auto next = mapped_.begin(); next != mapped_.end(); ++next) {
    auto& [address, extent] = *next;
    if (extent.present) continue;
    // The border between the GPU's pages and spilled ones need not fall where it did.
    if (const std::size_t size = backend_.shorten(extent.size); size < extent.size) {
      mapped_[address + size] = {extent.size - size, 0, false};
      extent.size = size;
    }
    const std::optional<Backend::Physical> memory = backend_.create(extent.size);
    if (!memory) return false;
    try {
      extent.present = backend_.map({address, extent.size}, extent.memory = *memory);
    } catch (...) {
      backend_.release(*memory, extent.size);
      throw;
    }
    if (extent.present) continue;
    backend_.release(*memory, extent.size);
    return false;
  }
  return true;
}

void Pool::park(const std::function<void(const std::vector<Range>&)>& save) {
  const Context::Scope scope(gpu->context);
  SlowPath path(supply_);
  path.take_turn();
  const std::vector<Range> ranges = paged_.extents.ranges();
  if (paged_.extents.is_parked() || ranges.empty()) return;
  save(ranges);
  paged_.extents.park();
}

bool Pool::unpark(const std::function<void(const std::vector<Range>&)>& restore) {
  const Context::Scope scope(gpu->context);
  SlowPath path(supply_);
  path.take_turn();
  // What was freed during the sleep need not come back.
  if (timeline_.can_wait() && path.wait(timeline_.now())) supply_.collect_deferred();
  paged_.extents.drop_idle();
  try {
    if (!paged_.extents.bring_back()) return paged_.extents.park(), false;
    restore(paged_.extents.ranges());
  } catch (const Error&) {
    paged_.extents.park();
    throw;
  }
  paged_.extents.end_parking();
  return true;
}

}  // namespace oakum
