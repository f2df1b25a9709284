// Tells the user what the core did unasked. It may be inside another library's call, so it never runs Python.
#pragma once

#include <cstddef>
#include <string>

namespace oakum {

// One line of JSON to the descriptor, if there is one. Otherwise the first of each kind goes to stderr.
void post_notice(const char* kind, int device, std::size_t bytes, const std::string& text);
// For what is routine, and so never goes to stderr. Returns whether the descriptor took it.
bool post_event(const char* kind, const char* reason, int device, std::size_t bytes, const std::string& text,
                double seconds = 0);
// A pipe that does not block, or -1.
void send_notices_to(int descriptor);

}  // namespace oakum
