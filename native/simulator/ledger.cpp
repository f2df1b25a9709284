#include "ledger.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "config.hpp"

namespace oakum::sim {
namespace {

// The file starts with the number of rows, then the rows. Byte 0's lock guards them; byte 1 + n's is row n's.
constexpr off_t kTableLock = 0;
constexpr off_t kRowsOffset = sizeof(std::uint64_t);

off_t row_lock(std::size_t row) { return static_cast<off_t>(row) + 1; }

void check_ledger(bool succeeded) {
  if (!succeeded) die("cannot use the ledger: %s.", std::strerror(errno));
}

short lock_byte(int file, int command, short type, off_t byte) {
  struct flock range = {};
  range.l_type = type;
  range.l_start = byte;
  range.l_len = 1;
  while (fcntl(file, command, &range) != 0) check_ledger(errno == EINTR);
  return range.l_type;
}

}  // namespace

// Locks and reads the table, and clears the rows that nobody holds any more.
class Ledger::Transaction {
 public:
  explicit Transaction(Ledger& ledger) : ledger_(ledger), file_(ledger.file_) {
    lock_byte(file_, F_OFD_SETLKW, F_WRLCK, kTableLock);
    std::uint64_t count = 0;
    check_ledger(pread(file_, &count, sizeof count, 0) >= 0);
    rows.resize(count);
    if (count != 0) check_ledger(pread(file_, rows.data(), count * sizeof(Row), kRowsOffset) >= 0);
    for (std::size_t row = 0; row < count; ++row) {
      if (rows[row].kind == Kind::kFree || ledger_.held_.contains(row)) continue;
      if (lock_byte(file_, F_OFD_GETLK, F_WRLCK, row_lock(row)) == F_UNLCK) clear(row);
    }
  }

  ~Transaction() { lock_byte(file_, F_OFD_SETLK, F_UNLCK, kTableLock); }

  std::uint64_t used(int slot) const {
    std::uint64_t sum = 0;
    for (const Row& row : rows) sum += row.slot == slot ? row.bytes : 0;
    return sum;
  }

  bool fits(int slot, std::uint64_t bytes) const {
    return bytes <= config().memory && used(slot) + bytes <= config().memory;
  }

  std::size_t add(Kind kind, int slot, std::uint64_t bytes) {
    std::size_t row = 0;
    while (row < rows.size() && rows[row].kind != Kind::kFree) ++row;
    if (row == rows.size()) {
      rows.emplace_back();
      std::uint64_t count = rows.size();
      check_ledger(pwrite(file_, &count, sizeof count, 0) >= 0);
    }
    rows[row] = {kind, slot, getpid(), 0, bytes};
    hold(row);
    save(row);
    return row;
  }

  void hold(std::size_t row) {
    if (++ledger_.held_[row] == 1) lock_byte(file_, F_OFD_SETLK, F_RDLCK, row_lock(row));
  }

  template <class Change>
  void change_own_row(int slot, Change change) {
    std::size_t own = rows.size();
    for (auto [row, references] : ledger_.held_) {
      if (rows[row].kind == Kind::kProcess && rows[row].slot == slot) own = row;
    }
    if (own == rows.size()) own = add(Kind::kProcess, slot, 0);
    change(rows[own]);
    save(own);
  }

  void disown(std::size_t row) {
    rows[row].pid = 0;
    save(row);
  }

  std::vector<Row> rows;

 private:
  void save(std::size_t row) {
    check_ledger(pwrite(file_, &rows[row], sizeof(Row), kRowsOffset + row * sizeof(Row)) >= 0);
  }

  void clear(std::size_t row) {
    if (rows[row].kind == Kind::kShareable) {
      int punch = FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE;
      check_ledger(fallocate(file_, punch, contents(row), rows[row].bytes) == 0);
    }
    rows[row] = {};
    save(row);
  }

  Ledger& ledger_;
  int file_;
};

Ledger::Ledger(const std::string& path)
    : file_(path.empty() ? memfd_create("oakum-simulator", MFD_CLOEXEC)
                         : open(path.c_str(), O_RDWR | O_CLOEXEC)) {}

void Ledger::close() {
  if (file_ >= 0) ::close(file_);
  file_ = -1;
}

std::vector<Ledger::Row> Ledger::rows() { return Transaction(*this).rows; }

std::uint64_t Ledger::used(int slot) { return Transaction(*this).used(slot); }

bool Ledger::charge(int slot, std::uint64_t bytes) {
  Transaction table(*this);
  if (!table.fits(slot, bytes)) return false;
  table.change_own_row(slot, [&](Row& row) { row.bytes += bytes; });
  return true;
}

void Ledger::refund(int slot, std::uint64_t bytes) {
  Transaction(*this).change_own_row(slot, [&](Row& row) { row.bytes -= bytes; });
}

void Ledger::set_context(int slot, bool active) {
  Transaction(*this).change_own_row(slot, [&](Row& row) { row.has_context = active; });
}

std::vector<Ledger::Row> Ledger::vacate() {
  Transaction table(*this);
  std::vector<Row> own;
  for (auto [row, references] : held_) {
    if (table.rows[row].kind == Kind::kProcess) own.push_back(table.rows[row]);
  }
  for (const Row& each : own)
    table.change_own_row(each.slot, [](Row& row) { row.bytes = row.has_context = 0; });
  return own;
}

bool Ledger::reoccupy(const std::vector<Row>& rows) {
  Transaction table(*this);
  for (const Row& each : rows) {
    if (!table.fits(each.slot, each.bytes)) return false;
  }
  for (const Row& each : rows) table.change_own_row(each.slot, [&](Row& row) { row = each; });
  return true;
}

std::uint64_t Ledger::contents(std::size_t row) { return (row + 1) * kMaxMemory; }

std::optional<std::size_t> Ledger::create_shareable(int slot, std::uint64_t bytes) {
  Transaction table(*this);
  if (!table.fits(slot, bytes)) return std::nullopt;
  std::size_t row = table.add(Kind::kShareable, slot, bytes);
  check_ledger(ftruncate(file_, contents(table.rows.size())) == 0);  // The table never shrinks.
  return row;
}

// The new description's file position says which row it stands for.
int Ledger::export_shareable(std::size_t row) {
  int exported = open(("/proc/self/fd/" + std::to_string(file_)).c_str(), O_RDONLY | O_CLOEXEC);
  if (exported >= 0) {
    lock_byte(exported, F_OFD_SETLK, F_RDLCK, row_lock(row));
    check_ledger(lseek(exported, row_lock(row), SEEK_SET) >= 0);
  }
  return exported;
}

std::optional<std::size_t> Ledger::import_shareable(int exported) {
  struct stat ours, theirs;
  if (fstat(file_, &ours) != 0 || fstat(exported, &theirs) != 0) return std::nullopt;
  if (ours.st_dev != theirs.st_dev || ours.st_ino != theirs.st_ino) return std::nullopt;
  Transaction table(*this);
  auto row = static_cast<std::size_t>(lseek(exported, 0, SEEK_CUR) - row_lock(0));
  if (row >= table.rows.size() || table.rows[row].kind != Kind::kShareable) return std::nullopt;
  table.hold(row);
  return row;
}

void Ledger::drop_shareable(std::size_t row) {
  if (--held_[row] != 0) return;
  held_.erase(row);
  lock_byte(file_, F_OFD_SETLK, F_UNLCK, row_lock(row));
  Transaction sweep(*this);
  if (sweep.rows[row].kind == Kind::kShareable && sweep.rows[row].pid == getpid()) sweep.disown(row);
}

}  // namespace oakum::sim
