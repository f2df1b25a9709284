#include "core/notices.hpp"

#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <set>

#include "core/error.hpp"
#include "core/process.hpp"
#include "core/text.hpp"

namespace oakum {
namespace {

std::atomic<int> listener{-1};

}  // namespace

void send_notices_to(int descriptor) { listener = descriptor; }

void post_notice(const char* kind, int device, std::size_t bytes, const std::string& text) {
  const std::string line = join("{\"kind\": \"", kind, "\", \"device\": ", device, ", \"bytes\": ", bytes,
                                ", \"text\": ", in_quotes(text, 1024), "}\n");
  if (const int descriptor = listener; descriptor >= 0 && write(descriptor, line.data(), line.size()) > 0)
    return;

  static auto* printed = new std::set<std::string>;
  const std::lock_guard lock(registry_mutex());
  if (printed->insert(kind).second) std::fprintf(stderr, "oakum: %s\n", text.c_str());
}

}  // namespace oakum
