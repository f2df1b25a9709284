// A GPU's primary context: made on first use, watched for faults and resets, and current only while needed.
#pragma once

#include <atomic>
#include <mutex>
#include <optional>

#include "core/process.hpp"
#include "driver/driver.hpp"

namespace oakum {

class Context {
 public:
  // Reasons for the pool to leave its fast path, in one word so that one load checks them all.
  enum Alert : unsigned { kLost = 1, kCapturing = 2, kForked = 4, kAsleep = 8 };

  // Makes the context current, and keeps reset() away, for a few driver calls.
  class Scope {
   public:
    explicit Scope(Context& context);
    ~Scope();
    Scope(const Scope&) = delete;

   private:
    DriverVisit visit_;
    Context& context_;
    bool pushed_ = false;
    int capture_mode_ = cu::kCaptureModeRelaxed;
  };

  // The driver must have started. Makes no context.
  explicit Context(int index);

  // The context, which is made if need be. Call inside a DriverVisit.
  cu::Context handle();
  // The same, or null where that would be slow.
  cu::Context handle_if_ready() const;
  // Of the GPU. Call inside a DriverVisit.
  int attribute(int which);
  // Whether the context exists, whoever made it. This and `fault` bring no process back.
  bool active() const;
  // Counts the contexts that this GPU has had. Events, handles and plain blocks die with theirs.
  std::uint64_t generation() const { return generation_; }

  // Throws unless `result`, from the function named `call`, is a success.
  void check(cu::Result result, const char* call) {
    if (result != cu::kSuccess) [[unlikely]] {
      raise(result, call);
    }
  }
  void throw_if_lost();
  // What killed the context. Asks the driver, and waits for nothing.
  std::optional<std::string> fault();

  // Destroys the context, unless another library holds it and `force` is false.
  void destroy(bool force);

  const cu::Api& api;
  const int index;
  cu::Device device = 0;
  std::string uuid;
  std::size_t total = 0;
  std::atomic<unsigned> alerts{0};

 private:
  [[noreturn]] void raise(cu::Result result, const char* call);
  void retain();
  void lose(cu::Result result);

  std::mutex mutex_;
  bool retained_ = false;
  std::atomic<cu::Context> handle_{nullptr};  // Null while it is absent, or being destroyed.
  std::atomic<cu::Api::Id> id_{0};
  std::atomic<std::uint64_t> generation_{0};
  std::atomic<cu::Result> fatal_{cu::kSuccess};
  std::atomic<int> scopes_{0};
  mutable std::atomic<bool> was_active_{false};
};

}  // namespace oakum
