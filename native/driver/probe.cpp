// oakum-probe locate|describe|UUID: loads or starts the driver, for a process that must not do so itself.
#include <unistd.h>

#include <csignal>
#include <cstdio>

#include "driver/description.hpp"
#include "driver/nvml.hpp"

int main(int count, char** arguments) {
  std::signal(SIGINT, SIG_IGN);  // Ctrl-C reaches the whole group, and would look like a broken driver.
  if (count > 1 && arguments[1] == std::string("locate")) {
    std::printf("%s%c", oakum::locate_driver_here().c_str(), 0);
  } else if (count > 1 && std::string(arguments[1]).starts_with("GPU-")) {
    if (const auto free = oakum::free_on_card(arguments[1])) std::printf("%zu", *free);
    std::putchar(0);
  } else {
    const oakum::DriverDescription description = oakum::describe_driver_here();
    std::printf("%d %s%c", description.gpu_count, description.json.c_str(), 0);
  }
  std::fflush(stdout);
  _exit(0);  // The parent is waiting, and the driver's orderly shutdown is slow.
}
