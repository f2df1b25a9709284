// The handles of cuBLAS, cuBLASLt, cuDNN, cuSOLVER and cuSPARSE, whose libraries are opened at run time.
#pragma once

#include <array>
#include <string_view>

#include "driver/gpu.hpp"
#include "handles/shelf.hpp"

namespace oakum {

class HandleLibrary {
 public:
  struct Recipe {
    const char* name;
    std::array<const char*, 2> files;  // Newest first.
    const char *create, *destroy, *set_stream;
    std::array<const char*, 2> resetters;  // Called with 0, so that no borrower inherits another's modes.
    std::array<int, 2> no_memory;          // The statuses with which `create` says so.
  };

  // In any letter case.
  static HandleLibrary& named(std::string_view name);
  // Of every library. Returns whether there were any. Does nothing during a graph capture.
  static bool destroy_idle(Gpu& gpu);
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
    int (*resetters[2])(void*, int);
  };

  void* open(bool may_load) const;
  const Functions& functions();
  void* create(Gpu& gpu);
  // A graph that was captured with one of its handles may use that handle's workspace at every replay.
  bool is_in_a_graph();

  std::atomic<const Functions*> functions_{nullptr};
  std::vector<GraphGone> graphs_;
};

}  // namespace oakum
