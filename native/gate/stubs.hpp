// A stand-in for each function of the driver, which passes its calls through the gate.
//
// Exports are changed in the driver's own symbol table, so that no list of names can fall behind a driver.
#pragma once

#include <cstdint>

#include "gate/kinds.hpp"
#include "gate/patching.hpp"

namespace oakum::gate {

using Word = std::uintptr_t;

struct Slot {
  void* function;
  Kind kind;
};

inline constexpr int kSlots = 8192;
extern Slot slots[kSlots];
// Calls from here are the driver's own.
extern Span driver_code;

// Says whether this process may ever sleep. It takes effect if, or once, the front is loaded and still
// unused.
void want(bool is_wanted);
// By the front, as it loads. `front` is any function of it.
void offer(const void* front, bool is_needed);
// Whether every call that another library makes passes through the gate.
bool is_complete();

// For a function that the front is about to hand out.
void* hand_out(std::string_view name, int version, void* function);
void cover_table(const void* table, const void* id);
// The function that a stand-in stands for. Any other comes back as it is.
void* behind(void* function);

}  // namespace oakum::gate
