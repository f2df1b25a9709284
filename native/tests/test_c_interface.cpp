// Each promise of oakum.h, one function each.
#include <thread>

#include "harness.hpp"

namespace {

std::uint64_t live(const char* kind, int device) {
  return simulator<std::uint64_t>("oakum_sim_live", kind, device);
}
std::uint64_t driver_calls() {
  return simulator<std::uint64_t>("oakum_sim_calls", static_cast<const char*>(nullptr));
}

void the_device_is_chosen_per_thread_and_asking_makes_no_context() {
  int device = OAKUM_CPU;
  CHECK(oakum_get_device(&device) == OAKUM_OK && device == 0);
  CHECK_FAILS(oakum_set_device(2), OAKUM_NO_DEVICE, "sees 2 GPUs");
  CHECK_FAILS(oakum_set_device(-7), OAKUM_INVALID, "Unknown device");
  CHECK_OK(oakum_set_device(1));
  std::thread([&] { CHECK(oakum_get_device(&device) == OAKUM_OK && device == 0); }).join();
  CHECK(oakum_get_device(&device) == OAKUM_OK && device == 1);
}

void a_second_free_is_refused_even_after_the_address_is_reused() {
  oakum_block first, second;
  CHECK_OK(oakum_allocate(&first, 4096, nullptr));
  CHECK_OK(oakum_free(&first));
  CHECK_OK(oakum_allocate(&second, 4096, nullptr));
  CHECK(second.ptr == first.ptr);
  CHECK_FAILS(oakum_free(&first), OAKUM_INVALID, "already been freed");
  CHECK_FAILS(oakum_record_stream(&first, nullptr), OAKUM_INVALID, "already been freed");
  CHECK(memory_of(1).used == 4096);
  CHECK_OK(oakum_free(&second));
}

void bad_arguments_are_refused() {
  oakum_block block;
  CHECK_FAILS(oakum_allocate(nullptr, 1, nullptr), OAKUM_INVALID, "`block` is null");
  CHECK_FAILS(oakum_allocate(&block, SIZE_MAX, nullptr), OAKUM_TOO_LARGE, "256.0 MiB in all");
  CHECK_OK(oakum_free(&block));
  CHECK(oakum_allocate(&block, 0, nullptr) == OAKUM_OK && !block.ptr);
  block.ptr = &block;
  CHECK_FAILS(oakum_free(&block), OAKUM_INVALID, "whole record");
  CHECK_FAILS(oakum_configure(1, "limit", "\n\x01"), OAKUM_INVALID, "not \"\\u000a\\u0001\"");
  CHECK_FAILS(oakum_configure(1, nullptr, "1"), OAKUM_INVALID, "`name` is null");
}

void an_opened_stream_needs_no_driver_call() {
  oakum_stream* opened = nullptr;
  oakum_block raw, block;
  const TestStream stream = create_stream();
  CHECK_OK(oakum_allocate(&raw, kMebibyte, stream));
  CHECK_OK(oakum_free(&raw));
  CHECK_OK(oakum_open_stream(&opened, stream));
  const std::uint64_t calls = driver_calls();
  CHECK_OK(oakum_allocate_on(&block, kMebibyte, opened));
  CHECK(block.ptr == raw.ptr);
  CHECK_OK(oakum_free(&block));
  CHECK(driver_calls() == calls);

  CHECK(simulator("cuDevicePrimaryCtxReset_v2", 1) == 0);
  CHECK_FAILS(oakum_allocate_on(&block, 64 * kMebibyte, opened), OAKUM_CONTEXT_LOST,
              "opened before cuda:1 was reset");
  oakum_close_stream(opened);
}

void a_noted_capture_keeps_an_opened_streams_blocks() {
  oakum_stream* opened = nullptr;
  oakum_block inside, after;
  void* graph = nullptr;
  const TestStream stream = create_stream();
  CHECK_OK(oakum_open_stream(&opened, stream));
  CHECK(oakum_allocate_on(&after, kMebibyte, opened) == OAKUM_OK && oakum_free(&after) == OAKUM_OK);
  CHECK(simulator("cuStreamBeginCapture_v2", stream, 0) == 0);
  CHECK_OK(oakum_note_capture(stream));
  CHECK(oakum_allocate_on(&inside, kMebibyte, opened) == OAKUM_OK && oakum_free(&inside) == OAKUM_OK);
  CHECK(simulator("cuStreamEndCapture", stream, &graph) == 0);
  CHECK(oakum_allocate_on(&after, kMebibyte, opened) == OAKUM_OK && oakum_free(&after) == OAKUM_OK);
  CHECK(after.ptr != inside.ptr);
  oakum_close_stream(opened);
}

void a_handle_is_returned_once() {
  oakum_handle first, second;
  CHECK_OK(oakum_borrow_handle(&first, "cuBLAS", nullptr));
  CHECK_OK(oakum_return_handle(&first));
  CHECK_OK(oakum_borrow_handle(&second, "cublas", create_stream()));
  CHECK(second.value == first.value);
  CHECK_FAILS(oakum_return_handle(&first), OAKUM_INVALID, "already been returned");
  CHECK_OK(oakum_return_handle(&second));
}

void emptying_gives_everything_back() {
  oakum_block pinned;
  CHECK_OK(oakum_allocate_pinned(&pinned, kMebibyte));
  std::memset(pinned.ptr, 1, kMebibyte);
  CHECK_OK(oakum_free(&pinned));
  const std::uint64_t held = live("bytes", 1) + live("pinned_bytes", 1);
  std::size_t released = 0;
  CHECK_OK(oakum_empty_cache(OAKUM_ALL_DEVICES, &released));
  CHECK(released == held && held > 64 * kMebibyte);
  CHECK(live("bytes", 1) == 0 && live("contexts_made", 0) == 0);
}

}  // namespace

int main() {
  the_device_is_chosen_per_thread_and_asking_makes_no_context();
  a_second_free_is_refused_even_after_the_address_is_reused();
  bad_arguments_are_refused();
  an_opened_stream_needs_no_driver_call();
  a_handle_is_returned_once();
  emptying_gives_everything_back();
  a_noted_capture_keeps_an_opened_streams_blocks();
}
