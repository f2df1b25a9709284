// Who holds how much of each card, in a file that all processes of a simulated machine share.
//
// A row counts while some open description of the file has a lock on it. The kernel drops those locks when
// the last descriptor closes, so a killed process gives its memory back, and an exported descriptor keeps
// memory alive in a process that never loaded the driver.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace oakum::sim {

class Ledger {
 public:
  enum class Kind : std::int32_t { kFree, kProcess, kShareable };

  // One process's own memory on one card, or one allocation that processes can share.
  struct Row {
    Kind kind = Kind::kFree;
    std::int32_t slot = 0;
    std::int32_t pid = 0;
    std::int32_t has_context = 0;
    std::uint64_t bytes = 0;
  };

  // An empty path makes a ledger for this process alone.
  explicit Ledger(const std::string& path);
  Ledger(const Ledger&) = delete;
  ~Ledger() { close(); }

  int descriptor() const { return file_; }  // Negative if the file did not open.
  void close();

  std::vector<Row> rows();
  std::uint64_t used(int slot);

  bool charge(int slot, std::uint64_t bytes);  // False if the card has too little free.
  void refund(int slot, std::uint64_t bytes);
  void set_context(int slot, bool active);

  // Empties this process's own rows, and returns them as they were.
  std::vector<Row> vacate();
  bool reoccupy(const std::vector<Row>& rows);  // False, with nothing taken, if any does not fit.

  // A shareable allocation's contents lie in this same file, at `contents(row)`.
  static std::uint64_t contents(std::size_t row);
  std::optional<std::size_t> create_shareable(int slot, std::uint64_t bytes);
  int export_shareable(std::size_t row);
  std::optional<std::size_t> import_shareable(int exported);
  void drop_shareable(std::size_t row);

 private:
  class Transaction;

  int file_;
  std::map<std::size_t, int> held_;  // References by row. A description cannot see its own locks.
};

}  // namespace oakum::sim
