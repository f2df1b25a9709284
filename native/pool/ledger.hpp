// Who holds how much of each GPU: in this process, or in all that share the file named by OAKUM_LEDGER.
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

  // This process's.
  static Ledger& own();
  // Of every process that has used the file.
  static std::vector<Holding> read(const std::string& path);

  Row row(const std::string& gpu, const std::string& holder, bool pooled);
  // Adds to the row and to its GPU's total, unless that would bring the row `bound` above `most`.
  bool add(Row row, std::size_t bytes, Row bound, std::size_t most);
  void subtract(Row row, std::size_t bytes);
  // Over all living processes.
  std::size_t sum(Row row);
  // This process's bytes, beside everybody's peaks.
  std::vector<Holding> holdings(const std::string& gpu);

 private:
  struct Book;
  class Lock;

  explicit Ledger(const char* path);
  void take_column();
  void forget_the_dead();
  std::size_t sum_locked(Row row) const;
  Row row_locked(const std::string& gpu, const std::string& holder, bool pooled);
  Holding describe(Row row, std::size_t bytes) const;

  Book* book_ = nullptr;
  int file_ = -1;
  unsigned column_ = ~0u;
};

}  // namespace oakum
