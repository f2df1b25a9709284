#include "sharing/write_alarm.hpp"

#include <signal.h>
#include <unistd.h>

#include <atomic>

#include "core/process.hpp"

namespace oakum {
namespace {

struct Watched {
  std::uintptr_t start;
  std::size_t size;
  std::string message;
  const Watched* next;
};

std::atomic<const Watched*> watched{nullptr};  // It only grows, so the handler needs no lock.
std::atomic_flag announced;                    // A parallel loop faults on many threads at once.
struct sigaction earlier;

void on_fault(int signal, siginfo_t* fault, void* context) {
  const bool from_kernel = fault->si_code > 0;
  const auto address = reinterpret_cast<std::uintptr_t>(fault->si_addr);
  for (const Watched* range = watched; from_kernel && range; range = range->next) {
    if (address - range->start >= range->size) continue;
    if (announced.test_and_set()) {
      sleep(1);  // So that this thread does not end the process before the first one has written.
    } else {
      [[maybe_unused]] const ssize_t written =
          write(STDERR_FILENO, range->message.data(), range->message.size());
    }
  }
  if (earlier.sa_handler == SIG_DFL || earlier.sa_handler == SIG_IGN) {
    sigaction(signal, &earlier, nullptr);
    if (!from_kernel) raise(signal);  // A real fault repeats by itself.
  } else if (earlier.sa_flags & SA_SIGINFO) {
    earlier.sa_sigaction(signal, fault, context);
  } else {
    earlier.sa_handler(signal);
  }
}

}  // namespace

void announce_writes(std::uintptr_t start, std::size_t size, const std::string& message) {
  const std::lock_guard lock(registry_mutex());
  if (watched.exchange(new Watched{start, size, message, watched})) return;
  struct sigaction action = {};
  action.sa_sigaction = on_fault;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER;
  sigaction(SIGSEGV, &action, &earlier);
}

}  // namespace oakum
