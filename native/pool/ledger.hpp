// Who holds how much of each GPU: in this process, or in all that share a file.
#pragma once

#include <string>
#include <vector>

namespace oakum {

struct Holding {
  std::string gpu;     // Its UUID, since processes may number the GPUs differently.
  std::string holder;  // Empty for the GPU's total.
  bool pooled;         // Served from the pool, and so not added to the total again.
  std::size_t bytes, peak;
};

class Ledger {
 public:
  using Row = unsigned;
  static constexpr unsigned kRows = 512;

  // This process's alone. It is in memory unless `keep_own_in` came first.
  static Ledger& own();
  // So that other processes can read it.
  static void keep_own_in(const std::string& path);
  // It stays open, since closing any descriptor of the file would drop this process's lock on it.
  static Ledger& open_for_good(const std::string& path);
  // Of every process that has used the file.
  static std::vector<Holding> read(const std::string& path);

  // Makes this process one of those that count in it.
  void join();
  Row row(const std::string& gpu, const std::string& holder, bool pooled);
  // Adds to the row and to its GPU's total, unless that would bring the row `bound` above `most`.
  bool add(Row row, std::size_t bytes, Row bound, std::size_t most);
  void subtract(Row row, std::size_t bytes);
  // In place of what this process had in the row.
  void set(Row row, std::size_t bytes);
  std::string holder_of(Row row);
  // Over all living processes.
  std::size_t sum(Row row);
  // This process's bytes, beside everybody's peaks.
  std::vector<Holding> holdings(const std::string& gpu);

 private:
  struct Book;
  class Lock;

  explicit Ledger(const char* path);
  void forget_the_dead();
  std::size_t sum_locked(Row row) const;
  Row row_locked(const std::string& gpu, const std::string& holder, bool pooled);
  Holding describe(Row row, std::size_t bytes) const;

  Book* book_ = nullptr;
  int file_ = -1;
  unsigned column_ = ~0u;
  int joined_by_ = 0;  // A pid, since a forked child needs a column of its own.
};

}  // namespace oakum
