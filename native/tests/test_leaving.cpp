// Threads use the driver through the gate while the process keeps leaving the card and returning.
#include <dlfcn.h>
#include <fcntl.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <future>
#include <random>

#include "api/leaving.hpp"
#include "api/presence.hpp"
#include "core/clock.hpp"
#include "core/error.hpp"
#include "driver/front.hpp"
#include "gate/stubs.hpp"
#include "harness.hpp"

namespace {

using namespace oakum;
using gate::Word;

constexpr int kCycles = 100, kThreads = 3;

template <typename... Arguments>
void call(const char* name, Arguments... arguments) {
  void* const function = dlsym(dlopen(kDriverLibrary, RTLD_LAZY), name);
  CHECK(gate::behind(function) != function);
  CHECK(reinterpret_cast<int (*)(Arguments...)>(function)(arguments...) == 0);
}

void use(unsigned seed, const std::atomic<bool>& is_done) {
  std::mt19937 random(seed);
  cu::Context context = nullptr;
  call("cuDevicePrimaryCtxRetain", &context, 0);
  call("cuCtxSetCurrent", context);
  while (!is_done) {
    cu::Address address = 0;
    Word written = random(), read = 0;
    call("cuMemAlloc_v2", &address, sizeof written);
    call("cuMemcpyHtoD_v2", address, static_cast<const void*>(&written), sizeof written);
    pause_for(static_cast<double>(random() % 2000) * 1e-6);
    call("cuCtxSetCurrent", context);
    call("cuMemcpyDtoH_v2", static_cast<void*>(&read), address, sizeof read);
    CHECK(read == written);
    call("cuMemFree_v2", address);
  }
}

Word weigh(Word a, int b, Word, Word, Word, Word, Word, Word, Word i, float x, Word j, double y, Word k) {
  return a + 2 * b + 3 * i + 4 * j + 5 * k + static_cast<Word>(6 * x + 7 * y);
}

}  // namespace

int main(int, char** arguments) {
  std::string folder = std::filesystem::temp_directory_path() / "oakum-test-XXXXXX";
  CHECK(mkdtemp(folder.data()));
  const std::string ledger = folder + "/ledger";
  close(creat(ledger.c_str(), 0600));
  setenv("OAKUM_SIMULATOR_LEDGER", ledger.c_str(), 1);
  setenv("OAKUM_NEIGHBOURS", folder.c_str(), 1);
  setenv("OAKUM_FRONT", arguments[1], 1);
  gate::want(true);
  CHECK(load_front() == Loading::kDone && gate::is_complete());

  // Arguments of every kind arrive, in registers and on the stack.
  const auto gated =
      reinterpret_cast<decltype(&weigh)>(gate::hand_out("cuWeigh", 0, reinterpret_cast<void*>(weigh)));
  for (int pass = 0; pass < 2; ++pass)
    CHECK(gated != weigh && gated(1, 2, 0, 0, 0, 0, 0, 0, 3, 6, 4, 7, 5) == 140);

  set_idle(0.001);
  call("cuInit", 0u);
  std::atomic<bool> is_done{false};
  std::vector<std::future<void>> users;
  for (unsigned seed = 0; seed < kThreads; ++seed) users.push_back(std::async(use, seed, std::cref(is_done)));
  for (int left = 0; left < kCycles; pause_for(0.001)) {
    const Departed departed = leave_card({"requested"});
    CHECK(departed.obstacle.empty());
    left += is_away();
  }
  is_done = true;
  for (std::future<void>& user : users) user.get();
  Presence::own().listing.withdraw();
  std::filesystem::remove_all(folder);
}
