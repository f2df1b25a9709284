// The folder in which neighbours meet: a file of entries for each, and a pipe for its messages.
//
// A file counts while its writer has a lock on it, which ends with the process and works between containers.
#pragma once

#include <atomic>
#include <mutex>
#include <vector>

#include "neighbours/entry.hpp"

namespace oakum::neighbours {

// OAKUM_NEIGHBOURS, or the default.
std::string folder_path();
// Why it cannot be used, or nothing. Makes it if need be.
std::string folder_problem();

// Those of the living. It clears away the files of the dead.
std::vector<Entry> read_entries();
void send(std::uint64_t id, const Message& message);

// Without a usable folder it does nothing.
class Listing {
 public:
  explicit Listing(bool listens);
  ~Listing() { withdraw(); }
  Listing(const Listing&) = delete;

  // Sets each entry's id, pid and time. If its files have been cleaned away, it makes them again.
  void publish(std::vector<Entry> entries);
  void withdraw();
  // Readable when there are messages, or -1. It may change at any `publish`.
  int pipe() const { return pipe_; }
  std::vector<Message> receive();

  const std::uint64_t id;

 private:
  void open_files();
  void close_files();

  std::mutex mutex_;
  const bool listens_;
  const int pid_;
  bool is_withdrawn_ = false;
  std::string path_;
  int file_ = -1;
  std::atomic<int> pipe_{-1};
};

}  // namespace oakum::neighbours
