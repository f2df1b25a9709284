// Finding the GPU that a call is about.
#pragma once

#include "call.hpp"

namespace oakum::sim {

Card& card_at(Device device);

// The calling thread's context, or null.
Card* current_or_null();
// The calling thread's context, which must be active and not faulted.
Card& current_card();

inline void require_healthy(const Card& card) { require(card.fault == kSuccess, card.fault); }

// It is misuse if another GPU's context is current.
void check_not_foreign(const Card& owner, const char* what);
// It is misuse if no context is current, too.
void check_current(const Card& owner, const char* what);

}  // namespace oakum::sim
