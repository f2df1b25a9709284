// What the gate does in the driver's place while the process is away.
#pragma once

#include <vector>

#include "core/visits.hpp"
#include "driver/driver.hpp"
#include "gate/stubs.hpp"

namespace oakum::gate {

// `gpus` are those that the process has used. Call it before the driver is locked.
void prepare_answers(const std::vector<int>& gpus);
// Makes the calls that were put off, and lifts kAway.
void catch_up();

// Takes note of what a question has shown, once the driver has answered it.
void learn(Visitor& visitor, Kind kind, Word first);
// Whether the call could be answered, or put off, without the driver. It then counts as a success.
bool answer(Visitor& visitor, const Slot& slot, Word first, Word second);

}  // namespace oakum::gate
