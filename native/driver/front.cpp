#include "driver/front.hpp"

#include <dlfcn.h>

#include <atomic>
#include <cstdlib>
#include <cstring>

#include "core/error.hpp"
#include "core/on_exit.hpp"
#include "core/paths.hpp"
#include "driver/description.hpp"
#include "driver/driver.hpp"

namespace oakum {
namespace {

namespace fs = std::filesystem;

std::atomic<FrontMode> current_mode{FrontMode::kAbsent};

bool is_loaded(const char* name) { return dlopen(name, RTLD_LAZY | RTLD_NOLOAD) != nullptr; }

Loading loaded_already() { return next_driver() ? Loading::kDone : Loading::kTooLate; }

}  // namespace

FrontMode front_mode() { return current_mode.load(std::memory_order_relaxed); }

void raise_front_mode(FrontMode mode) {
  for (FrontMode seen = current_mode; seen < mode && !current_mode.compare_exchange_weak(seen, mode);) {
  }
}

void* next_driver() {
  void* first = dlopen(kDriverLibrary, RTLD_LAZY | RTLD_NOLOAD);
  return first && dlsym(first, "oakum_front_claim_names") ? dlopen(kNextDriver, RTLD_LAZY | RTLD_NOLOAD)
                                                          : nullptr;
}

std::optional<std::string> make_front_folder() {
  const std::string driver = locate_driver();
  if (driver.empty()) return {};
  // Its users would reach it past the hooks, or fail in them.
  if (driver == kDriverTooOld) fail(OAKUM_UNAVAILABLE, kNoParticularDevice, kDriverTooOld);
  try {
    std::string folder = fs::absolute(fs::temp_directory_path() / "oakum-XXXXXX");
    if (!mkdtemp(folder.data())) throw std::system_error(errno, std::generic_category(), folder);
    for (const char* name : {kDriverLibrary, "libcuda.so"}) {
      fs::create_symlink(beside_the_core("liboakum-front.so"), fs::path(folder) / name);
    }
    fs::create_symlink(beside_the_core("liboakum.so"), fs::path(folder) / "liboakum.so");
    fs::create_symlink(driver, fs::path(folder) / kNextDriver);
    return folder;
  } catch (const std::system_error& error) {
    fail(OAKUM_UNAVAILABLE, kNoParticularDevice,
         "Oakum needs a temporary folder to stand in front of the driver (", error.what(),
         "). Set TMPDIR to a folder that can be written.");
  }
}

Loading load_front() {
  if (is_loaded(kDriverLibrary)) return loaded_already();
  const std::optional<std::string> folder = make_front_folder();
  if (!folder) return Loading::kNoDriver;
  const OnExit remove([&] {
    std::error_code ignored;
    fs::remove_all(*folder, ignored);
  });
  if (is_loaded(kDriverLibrary)) return loaded_already();  // Another thread was quicker.
  void* front = dlopen((fs::path(*folder) / kDriverLibrary).c_str(), RTLD_NOW);
  if (!front)
    fail(OAKUM_UNAVAILABLE, kNoParticularDevice, "Oakum could not stand in front of the driver: ", dlerror());
  reinterpret_cast<void (*)()>(dlsym(front, "oakum_front_claim_names"))();
  return loaded_already();
}

void load_front_if_possible() {
  try {
    load_front();
  } catch (const Error&) {  // Only install() needs it, and will say that it comes too late.
  }
}

}  // namespace oakum
