#include "core/notices.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <set>

#include "core/error.hpp"
#include "core/process.hpp"
#include "core/text.hpp"

namespace oakum {
namespace {

std::atomic<int> listener{-1};

}  // namespace

void send_notices_to(int descriptor) { listener = descriptor; }

// The file is for `oakum run`, which reports and records what its command's processes do.
bool post_event(const char* kind, const char* reason, int device, std::size_t bytes, const std::string& text,
                double seconds) {
  const double time =
      std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
  const auto line = [&](bool is_heard) {
    return join(std::fixed, "{\"kind\": \"", kind, "\", \"reason\": \"", reason, "\", \"device\": ", device,
                ", \"bytes\": ", bytes, ", \"seconds\": ", seconds, ", \"time\": ", time,
                ", \"pid\": ", getpid(), ", \"heard\": ", is_heard, ", \"text\": ", in_quotes(text, 2048),
                "}\n");
  };
  const auto put = [](int file, const std::string& all) {
    return file >= 0 && write(file, all.data(), all.size()) > 0;
  };
  const bool is_heard = put(listener, line(true));
  if (const char* path = std::getenv("OAKUM_EVENTS"); path && !text.empty()) {
    const int file = open(path, O_WRONLY | O_APPEND | O_CLOEXEC);
    put(file, line(is_heard));
    if (file >= 0) close(file);
  }
  return is_heard;
}

void post_notice(const char* kind, int device, std::size_t bytes, const std::string& text) {
  if (post_event(kind, "", device, bytes, text)) return;
  static auto* printed = new std::set<std::string>;
  const std::lock_guard lock(registry_mutex());
  if (printed->insert(kind).second) std::fprintf(stderr, "oakum: %s\n", text.c_str());
}

}  // namespace oakum
