// Keeps Oakum out of the driver once the process is exiting, and in a forked child.
//
// Every long-lived object of the core is leaked on purpose, so that no destructor runs at exit.
#pragma once

#include <mutex>

namespace oakum {

// Spans driver or library calls. Exit waits for it to end. It cannot begin later, or in a forked child.
class DriverVisit {
 public:
  explicit DriverVisit(int device);
  ~DriverVisit();
  DriverVisit(const DriverVisit&) = delete;

 private:
  struct Visitor* visitor_;
};

// Whether a DriverVisit would be refused.
bool driver_is_closed();
// Whether this is a forked child of a process that had started the driver.
bool forked_from_driver();

// Call after starting the driver or a library, so that our exit handler runs before theirs. Each call takes
// memory for good.
void close_driver_at_exit();
void close_driver();
// From now on, forked children stay out of the driver.
void note_driver_started();

// For the short sections that look up or create process-wide things. A forked child finds it unlocked.
std::recursive_mutex& registry_mutex();

}  // namespace oakum
