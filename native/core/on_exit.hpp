// Runs a function when its scope ends, by return or by exception.
#pragma once

namespace oakum {

template <typename Function>
class OnExit {
 public:
  explicit OnExit(Function function) : function_(function) {}
  ~OnExit() { function_(); }
  OnExit(const OnExit&) = delete;

 private:
  Function function_;
};

}  // namespace oakum
