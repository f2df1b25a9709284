// What the gate does in the driver's place while the process is away.
#pragma once

#include "core/visits.hpp"
#include "driver/driver.hpp"
#include "gate/stubs.hpp"

namespace oakum::gate {

// Before the driver is locked.
void prepare_answers();
// Makes the calls that were put off, and lifts kAway.
void catch_up();

// Takes note of what a question has shown, once the driver has answered it.
void learn(Visitor& visitor, Kind kind, Word first, Word second);
// Whether the call could be answered, or put off, without the driver. It then counts as a success.
bool answer(Visitor& visitor, const Slot& slot, Word first, Word second, Word third);

}  // namespace oakum::gate
