// Keeps Oakum out of the driver once the process is exiting, and in a forked child.
//
// Every long-lived object of the core is leaked on purpose, so that no destructor runs at exit.
#pragma once

#include <mutex>

#include "core/visits.hpp"

namespace oakum {

// Whether a DriverVisit would be refused.
bool driver_is_closed();
// Whether the process, or its Python, has begun to exit.
bool is_exiting();
// Whether this is a forked child of a process that had started the driver.
bool forked_from_driver();

// Call after starting the driver or a library, so that our exit handler runs before theirs. Each call takes
// memory for good.
void close_driver_at_exit();
void close_driver();
// From now on, forked children stay out of the driver.
void note_driver_started();

// For the short sections that look up or create process-wide things. A forked child finds it unlocked.
// Begin no DriverVisit under it, since whoever moves the GPU's state needs it.
std::recursive_mutex& registry_mutex();

}  // namespace oakum
