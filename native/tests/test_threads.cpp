// test_threads DEVICE POOL: seeded threads pass marked blocks to each other, under a limit that they keep
// hitting, on streams that lag, while they empty the cache, borrow handles and check the invariants.
#include <random>
#include <utility>

#include "api/pools.hpp"
#include "harness.hpp"

namespace {

constexpr int kThreads = 6, kSteps = 4000;
constexpr std::size_t kLimit = 48 * kMebibyte;

struct Item {
  oakum_block block;
  std::size_t size;
  unsigned char mark;
};

int device;
std::mutex mutex;
std::vector<Item> passed;
std::atomic<int> refusals;

// Simulated memory is the host's, so both ends of a block can be marked and read directly.
unsigned char& end_of(const Item& item, bool last) {
  return static_cast<unsigned char*>(item.block.ptr)[last ? item.size - 1 : 0];
}

void release(const Item& item) {
  CHECK(end_of(item, false) == item.mark && end_of(item, true) == item.mark);
  CHECK_OK(oakum_free(&item.block));
}

void work(unsigned seed) {
  std::mt19937 random(seed);
  const auto one_in = [&](unsigned odds) { return random() % odds == 0; };
  CHECK_OK(oakum_set_device(device));
  const bool on_gpu = device != OAKUM_CPU;
  TestStream stream = on_gpu && seed % 3 ? create_stream() : nullptr;

  for (int step = 0; step < kSteps; ++step) {
    if (on_gpu && one_in(20)) simulator<std::uint64_t>("oakum_sim_hold_until_awaited", stream);
    if (stream && one_in(200))
      CHECK(simulator("cuStreamDestroy_v2", std::exchange(stream, create_stream())) == 0);
    if (one_in(300)) CHECK_OK(oakum_empty_cache(device, nullptr));
    if (one_in(500)) oakum::pool_of(device).check();
    if (on_gpu && one_in(100)) {
      oakum_handle handle;
      if (oakum_borrow_handle(&handle, "cublas", stream) == OAKUM_OK) CHECK_OK(oakum_return_handle(&handle));
    }

    Item item{{}, 1 + random() % (std::size_t{2} << random() % 24), static_cast<unsigned char>(random())};
    const oakum_status status = oakum_allocate(&item.block, item.size, stream);
    CHECK(status == OAKUM_OK || status == OAKUM_OUT_OF_MEMORY);
    refusals += status != OAKUM_OK;
    if (status == OAKUM_OK) end_of(item, false) = end_of(item, true) = item.mark;

    std::unique_lock lock(mutex);
    if (status == OAKUM_OK) passed.push_back(item);
    if (passed.size() < (status == OAKUM_OK ? 60 : 1)) continue;
    std::swap(passed[random() % passed.size()], passed.back());
    item = passed.back();
    passed.pop_back();
    lock.unlock();
    if (one_in(4)) CHECK_OK(oakum_record_stream(&item.block, stream));
    release(item);
  }
}

}  // namespace

int main(int, char** arguments) {
  device = oakum::parse_device(arguments[1]);
  CHECK_OK(oakum_configure(device, "pool", arguments[2]));
  CHECK_OK(oakum_configure(device, "limit", "48MiB"));
  std::vector<std::thread> threads;
  for (unsigned seed = 0; seed < kThreads; ++seed) threads.emplace_back(work, seed);
  for (std::thread& thread : threads) thread.join();

  for (const Item& item : passed) release(item);
  oakum::pool_of(device).check();
  CHECK_OK(oakum_empty_cache(device, nullptr));
  const oakum_memory memory = memory_of(device);
  CHECK(memory.used == 0 && memory.cached == 0);
  CHECK(memory.peak <= kLimit && memory.peak > kLimit / 2 && refusals > 0);
}
