// oakum-probe: starts the driver and describes it, for a process that must not start it itself.
#include <unistd.h>

#include <csignal>
#include <cstdio>

#include "driver/description.hpp"

int main() {
  std::signal(SIGINT, SIG_IGN);  // Ctrl-C reaches the whole group, and would look like a broken driver.
  const oakum::DriverDescription description = oakum::describe_driver_here();
  std::printf("%d %s\n", description.gpu_count, description.json.c_str());
  std::fflush(stdout);
  _exit(0);  // The parent is waiting, and the driver's orderly shutdown is slow.
}
