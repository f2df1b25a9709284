// Keeps the idle handles of one kind, for each device, and knows which are out on loan.
//
// It makes and destroys none, so no lock is held during a library's call, and nothing is tied to a thread.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <vector>

namespace oakum {

class HandleShelf {
 public:
  struct Loan {
    void* handle;
    std::uint64_t serial;
  };

  // The idle handle that was used last. Those of an older context move to the dead.
  std::optional<Loan> lend(int device);
  // Lends a handle that has just been made.
  Loan lend_new(int device, void* handle);
  // Throws if it has been given back already.
  void give_back(std::uint64_t serial);

  // For the caller to destroy.
  std::vector<void*> take_idle(int device);
  void put_back(int device, const std::vector<void*>& handles);
  // Those whose context has gone. Destroying one would crash.
  std::vector<void*> take_dead();
  std::vector<int> devices_with_idle() const;
  bool has_idle(int device) const { return std::ranges::count(devices_with_idle(), device) > 0; }

  // Over all shelves.
  static std::size_t on_loan(int device);

 private:
  struct Entry {
    void* handle;
    int device;
    std::uint64_t generation;
  };

  Entry end_loan(std::uint64_t serial);
  std::vector<Entry>& idle_on(int device);

  std::map<int, std::vector<Entry>> idle_;
  std::map<std::uint64_t, Entry> lent_;
  std::vector<void*> dead_;
  std::uint64_t serial_ = 0;
};

}  // namespace oakum
