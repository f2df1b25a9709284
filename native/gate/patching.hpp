// Changes where loaded libraries' symbols and tables point.
#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

namespace oakum::gate {

struct Span {
  std::uintptr_t start = 0, size = 0;

  bool holds(const void* address) const { return reinterpret_cast<std::uintptr_t>(address) - start < size; }
};

// Gives a function's stand-in, or the function itself.
using Replace = std::function<void*(std::string_view name, void* function)>;

// The executable part of the library that has this function.
Span code_around(const void* function);

// Each returns false if the system refuses to let it write.
// From now on, whoever looks up an export of the library that has `function` gets the stand-in.
bool replace_exports(const void* function, const Replace& replace);
// The same for the libraries that the loader has already bound to some export.
bool replace_imports(const Replace& replace);
// The same for the pointers into `code` in a table of functions.
bool replace_in_table(void** table, Span code, const Replace& replace);

}  // namespace oakum::gate
