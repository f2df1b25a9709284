// Oakum, through its public C interface alone. OPENED_STREAM chooses between its two ways to allocate.
#include <oakum.h>

#include <stdexcept>

namespace {

void check(oakum_status status) {
  if (status != OAKUM_OK) throw std::runtime_error(oakum_last_error());
}

class Allocator {
 public:
  using Block = oakum_block;

  static void start() { check(oakum_set_device(0)); }
  static bool reserve(size_t) { return true; }
  static void release() { check(oakum_empty_cache(0, nullptr)); }

  explicit Allocator(void* stream) : stream_(stream) {
    check(oakum_set_device(0));
    if (OPENED_STREAM) check(oakum_open_stream(&opened_, stream));
  }

  bool allocate(Block& block, size_t size) {
    const oakum_status status =
        OPENED_STREAM ? oakum_allocate_on(&block, size, opened_) : oakum_allocate(&block, size, stream_);
    if (status == OAKUM_OUT_OF_MEMORY || status == OAKUM_TOO_LARGE) return false;
    check(status);
    return true;
  }
  void free(Block& block) { check(oakum_free(&block)); }

 private:
  void* stream_;
  oakum_stream* opened_ = nullptr;
};

}  // namespace

#include "lane.hpp"
