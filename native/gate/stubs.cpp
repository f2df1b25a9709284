#include "gate/stubs.hpp"

#include <dlfcn.h>
#include <pthread.h>

#include <cstring>
#include <map>
#include <mutex>

#include "core/process.hpp"
#include "driver/front.hpp"
#include "driver/nvml.hpp"

// Each stub puts its number in the eighth floating-point argument, which no driver function has, and goes on
// to oakum_gate_call with every other register and the stack as it found them.
#if defined(__x86_64__)
#define STUB "endbr64; movl $oakum_stub, %r11d; jmp 1f"
#define JUMP "movq %r11, %xmm7; jmp oakum_gate_call"
#elif defined(__aarch64__)
#define STUB "hint 34; mov x17, #oakum_stub; b 1f"
#define JUMP "fmov d7, x17; b oakum_gate_call"
#else
#error "Oakum supports x86-64 and aarch64."
#endif

asm(".pushsection .text\n .balign 16\n .globl oakum_gate_stubs\n .hidden oakum_gate_stubs\n"
    "oakum_gate_stubs:\n .cfi_startproc\n .set oakum_stub, 0\n"
    ".rept 8192\n .balign 16\n" STUB
    "\n .set oakum_stub, oakum_stub + 1\n .endr\n"
    "1:" JUMP "\n .cfi_endproc\n .popsection");

extern "C" [[gnu::visibility("hidden")]] char oakum_gate_stubs[oakum::gate::kSlots][16];

namespace oakum::gate {

Slot slots[kSlots];
Span driver_code;

namespace {

// The runtime checks this table's addresses as it starts, and refuses a driver in which they have changed.
constexpr unsigned char kIntegrityTable[16] = {0xd4, 0x08, 0x20, 0x55, 0xbd, 0xe6, 0x70, 0x4b,
                                               0x8d, 0x34, 0xba, 0x12, 0x3c, 0x66, 0xe1, 0xf2};

// It guards these. NVML asks for tables under the pool's lock, where the registry's must not be taken.
std::recursive_mutex& stubs_mutex = *new std::recursive_mutex;
const int stubs_fork_handlers = pthread_atfork([] { stubs_mutex.lock(); }, [] { stubs_mutex.unlock(); },
                                               [] { new (&stubs_mutex) std::recursive_mutex; });
bool is_wanted = false, is_raised = false;
const void* front_function = nullptr;
std::map<void*, void*>& stubs = *new std::map<void*, void*>;
std::atomic<bool> has_gap{false}, covers_exports{false};

void* stub_for(std::string_view name, void* function) {
  if (!function || behind(function) != function) return function;
  const std::lock_guard lock(stubs_mutex);
  if (const auto known = stubs.find(function); known != stubs.end()) return known->second;
  const std::size_t number = stubs.size();
  if (number == kSlots) return has_gap = true, function;
  slots[number] = {function, kind_of(name)};
  return stubs[function] = oakum_gate_stubs[number];
}

void* stub_for_export(std::string_view name, void* function) {
  return is_entry_point(name) ? stub_for(name, function) : function;
}

void* known_stub(std::string_view name, void* function) {
  const auto known = is_entry_point(name) ? stubs.find(function) : stubs.end();
  return known == stubs.end() ? function : known->second;
}

void raise_if_due() {
  std::unique_lock lock(stubs_mutex);
  if (!is_wanted || !front_function || has_gap || is_raised) return;
  is_raised = true;
  lock.unlock();  // The loader has a lock of its own, under which libraries look up functions.
  void* const driver = dlopen(kNextDriver, RTLD_LAZY | RTLD_NOLOAD);
  const auto count_devices = reinterpret_cast<cu::Result (*)(int*)>(dlsym(driver, "cuDeviceGetCount"));
  if (int count = 0; !count_devices || count_devices(&count) == cu::kSuccess) return;  // Somebody has begun.
  void* const nvml = nvml_function("nvmlInit_v2");
  driver_code = code_around(reinterpret_cast<void*>(count_devices));
  lock.lock();
  covers_exports = replace_exports(reinterpret_cast<void*>(count_devices), stub_for_export) &&
                   replace_exports(front_function, stub_for_export) &&
                   (!nvml || replace_exports(nvml, stub_for_export)) && replace_imports(known_stub);
}

}  // namespace

void want(bool wanted) {
  std::unique_lock lock(stubs_mutex);
  is_wanted = wanted;
  lock.unlock();
  raise_if_due();
}

void offer(const void* front, bool is_needed) {
  std::unique_lock lock(stubs_mutex);
  front_function = front;
  is_wanted |= is_needed;
  lock.unlock();
  raise_if_due();
}

bool is_complete() { return covers_exports && !has_gap; }

void* hand_out(std::string_view name, int version, void* function) {
  if (name == "cuCtxGetDevice" && version >= 13000) name = "cuCtxGetDevice_v2";
  if (covers_exports) return stub_for(name, function);
  has_gap = true;
  return function;
}

void cover_table(const void* table, const void* id) {
  if (!table || std::memcmp(id, kIntegrityTable, sizeof kIntegrityTable) == 0) return;
  const std::lock_guard lock(stubs_mutex);
  if (!replace_in_table(static_cast<void**>(const_cast<void*>(table)), driver_code, stub_for)) has_gap = true;
}

void* behind(void* function) {
  const Word offset = reinterpret_cast<Word>(function) - reinterpret_cast<Word>(oakum_gate_stubs);
  return offset < sizeof oakum_gate_stubs ? slots[offset / sizeof *oakum_gate_stubs].function : function;
}

}  // namespace oakum::gate
