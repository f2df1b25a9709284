// The handles of cuBLAS, cuBLASLt, cuDNN, cuSOLVER and cuSPARSE, whose libraries are opened at run time.
#pragma once

#include <array>
#include <string_view>

#include "core/text.hpp"
#include "driver/gpu.hpp"
#include "handles/shelf.hpp"

namespace oakum {

class HandleLibrary {
 public:
  // A function that sets one of a handle's modes, and the value that a new handle has. Old libraries lack
  // some.
  struct Mode {
    const char* setter;
    int initial;
  };
  static constexpr int kMostModes = 5;

  struct Recipe {
    const char* name;
    std::array<const char*, 2> files;  // Newest first.
    int first_needs;                   // The CUDA version that the first file needs of the driver.
    const char *create, *destroy, *set_stream;
    std::array<Mode, kMostModes> modes;  // Set at each loan, so that no borrower inherits another's.
    std::array<int, 2> no_memory;        // The statuses with which `create` says so.
    bool leaks = false;                  // Whether destroying a handle leaves memory behind for good.
  };

  // In any letter case.
  static HandleLibrary& named(std::string_view name);
  // Returns whether there were any. Does nothing during a graph capture. Handles that leak are kept, since
  // making them again and again would cost more than they hold.
  static bool destroy_idle(Gpu& gpu, bool even_if_they_leak = false);
  // Of those that do not leak.
  static bool any_idle(const Gpu& gpu);

  explicit HandleLibrary(const Recipe& recipe_) : recipe(recipe_) {}

  // Whether the process has already loaded it. That copy is the one whose handles the program can use.
  bool is_loaded() const { return open(false) != nullptr; }
  // Throws OAKUM_OUT_OF_MEMORY if a handle has to be made and does not fit.
  HandleShelf::Loan borrow(Gpu& gpu, void* stream);

  const Recipe recipe;
  HandleShelf shelf;

 private:
  struct Functions {
    int (*create)(void**);
    int (*destroy)(void*);
    int (*set_stream)(void*, void*);
    int (*set_mode[kMostModes])(void*, int);
  };

  void* open(bool may_load) const;
  const Functions& functions();
  void* create(Gpu& gpu);
  bool is_too_new_for(const cu::Api& api) const;
  // A graph that was captured with one of its handles may use that handle's workspace at every replay.
  bool is_in_a_graph();

  std::atomic<const Functions*> functions_{nullptr};
  std::atomic<bool> has_started_on_[kMaxGpus]{};
  std::vector<GraphGone> graphs_;
};

}  // namespace oakum
