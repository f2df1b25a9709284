#include "pool/ledger.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <cstring>
#include <map>
#include <mutex>
#include <optional>

#include "core/error.hpp"
#include "core/on_exit.hpp"
#include "core/process.hpp"
#include "core/text.hpp"

namespace oakum {
namespace {

constexpr unsigned kColumns = 1024;
constexpr unsigned kRowsForTotals = 4 * kMaxGpus;  // Kept back, so that every GPU can always be counted.
constexpr std::uint64_t kFormat = 0x6f616b756d000001;

// A process proves that it lives by a lock on one byte of the file, which the kernel drops when it dies.
struct flock lock_on(off_t byte, short type) {
  struct flock lock{};
  lock.l_type = type;
  lock.l_start = byte;
  lock.l_len = 1;
  return lock;
}

bool set_lock(int file, int command, off_t byte, short type) {
  struct flock lock = lock_on(byte, type);
  return TEMP_FAILURE_RETRY(fcntl(file, command, &lock)) == 0;
}

// The registry's mutex guards both.
Ledger* own_ledger = nullptr;

std::map<std::string, Ledger*>& open_ledgers() {
  static auto* by_path = new std::map<std::string, Ledger*>;
  return *by_path;
}

}  // namespace

// Mostly untouched, and so mostly free.
struct Ledger::Book {
  struct Label {
    char gpu[48], holder[64];
    bool pooled;
    Row total;
    std::uint64_t peak;
  };

  std::uint64_t format;
  pthread_mutex_t mutex;
  unsigned rows, columns;
  Label labels[kRows];
  std::uint64_t bytes[kColumns][kRows];  // A column for each process.
};

class Ledger::Lock {
 public:
  explicit Lock(Book& book) : mutex_(book.mutex) {
    // A process that died in here can only have spoiled its own column, which is about to be cleared.
    if (pthread_mutex_lock(&mutex_) == EOWNERDEAD) pthread_mutex_consistent(&mutex_);
  }
  ~Lock() { pthread_mutex_unlock(&mutex_); }

 private:
  pthread_mutex_t& mutex_;
};

Ledger::Ledger(const char* path) {
  const auto require = [&](bool holds, const char* why = nullptr) {
    if (holds) return;
    const std::string reason = why ? why : std::strerror(errno);
    if (file_ >= 0) close(file_);
    fail(OAKUM_UNAVAILABLE, kNoParticularDevice, "Cannot use the ledger ", in_quotes(path ? path : "", 200),
         ": ", reason, ".");
  };
  if (path) {
    struct stat status{};
    require((file_ = open(path, O_RDWR | O_CLOEXEC)) >= 0);
    require(set_lock(file_, F_OFD_SETLKW, kColumns, F_WRLCK) && fstat(file_, &status) == 0);
    require(status.st_size == 0 || status.st_size == sizeof(Book), "it is neither empty nor a ledger");
    require(ftruncate(file_, sizeof(Book)) == 0);
  }
  void* memory = mmap(nullptr, sizeof(Book), PROT_READ | PROT_WRITE,
                      path ? MAP_SHARED : MAP_PRIVATE | MAP_ANONYMOUS, file_, 0);
  require(memory != MAP_FAILED);
  book_ = static_cast<Book*>(memory);
  if (book_->format == 0) {
    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
    pthread_mutex_init(&book_->mutex, &attributes);
    book_->format = kFormat;
  }
  require(book_->format == kFormat, "another version of Oakum wrote it");
  if (path) set_lock(file_, F_OFD_SETLK, kColumns, F_UNLCK);
}

Ledger& Ledger::own() {
  const std::lock_guard lock(registry_mutex());
  if (!own_ledger) own_ledger = new Ledger(nullptr);
  own_ledger->join();
  return *own_ledger;
}

void Ledger::keep_own_in(const std::string& path) {
  const std::lock_guard lock(registry_mutex());
  if (!own_ledger) own_ledger = &open_for_good(path);
}

Ledger& Ledger::open_for_good(const std::string& path) {
  const std::lock_guard lock(registry_mutex());
  if (!open_ledgers().contains(path)) open_ledgers().emplace(path, new Ledger(path.c_str()));
  return *open_ledgers()[path];
}

// The lock is the process's and not the descriptor's, so that a forked child does not keep it alive.
void Ledger::join() {
  const Lock lock(*book_);
  if (joined_by_ == getpid()) return;
  for (column_ = 0; file_ >= 0 && !set_lock(file_, F_SETLK, column_, F_WRLCK);) {
    if (++column_ == kColumns) {
      fail(OAKUM_UNAVAILABLE, kNoParticularDevice, "At most ", kColumns, " processes can share one limit.");
    }
  }
  std::fill_n(book_->bytes[column_], book_->rows, 0);
  book_->columns = std::max(book_->columns, column_ + 1);
  joined_by_ = getpid();
}

void Ledger::forget_the_dead() {
  for (unsigned column = 0; column < book_->columns; ++column) {
    std::uint64_t* bytes = book_->bytes[column];
    if (column == column_ || std::count(bytes, bytes + book_->rows, 0) == book_->rows) continue;
    struct flock owner = lock_on(column, F_WRLCK);
    if (fcntl(file_, F_OFD_GETLK, &owner) == 0 && owner.l_type == F_UNLCK) std::fill_n(bytes, book_->rows, 0);
  }
}

std::size_t Ledger::sum_locked(Row row) const {
  std::size_t total = 0;
  for (unsigned column = 0; column < book_->columns; ++column) total += book_->bytes[column][row];
  return total;
}

std::size_t Ledger::sum(Row row) {
  const Lock lock(*book_);
  forget_the_dead();
  return sum_locked(row);
}

Ledger::Row Ledger::row_locked(const std::string& gpu, const std::string& holder, bool pooled) {
  for (Row row = 0; row < book_->rows; ++row) {
    const Book::Label& label = book_->labels[row];
    if (label.gpu == gpu && label.holder == holder && label.pooled == pooled) return row;
  }
  const bool essential = holder.empty() || holder == "oakum" || holder == "other";
  if (!essential && book_->rows >= kRows - kRowsForTotals) return row_locked(gpu, "other", pooled);
  const Row total = holder.empty() ? book_->rows : row_locked(gpu, "", false);
  if (book_->rows == kRows) fail(OAKUM_UNAVAILABLE, kNoParticularDevice, "Too many GPUs share one ledger.");
  Book::Label& label = book_->labels[book_->rows] = {{}, {}, pooled, total, 0};
  gpu.copy(label.gpu, sizeof label.gpu - 1);
  holder.copy(label.holder, sizeof label.holder - 1);
  return book_->rows++;
}

Ledger::Row Ledger::row(const std::string& gpu, const std::string& holder, bool pooled) {
  const Lock lock(*book_);
  return row_locked(gpu, holder.substr(0, sizeof(Book::Label::holder) - 1), pooled);
}

bool Ledger::add(Row row, std::size_t bytes, Row bound, std::size_t most) {
  const Lock lock(*book_);
  const Book::Label& label = book_->labels[row];
  const auto exceeds = [&](Row summed, std::size_t ceiling) {
    return bytes > ceiling || sum_locked(summed) > ceiling - bytes;
  };
  if (exceeds(bound, most) || exceeds(row, label.peak) ||
      (!label.pooled && exceeds(label.total, book_->labels[label.total].peak))) {
    forget_the_dead();
  }
  if (exceeds(bound, most)) return false;
  for (const Row changed : {row, label.total}) {
    book_->bytes[column_][changed] += bytes;
    book_->labels[changed].peak = std::max<std::uint64_t>(book_->labels[changed].peak, sum_locked(changed));
    if (label.pooled) break;
  }
  return true;
}

void Ledger::subtract(Row row, std::size_t bytes) {
  const Lock lock(*book_);
  const Book::Label& label = book_->labels[row];
  for (const Row changed : {row, label.total}) {
    std::uint64_t& own = book_->bytes[column_][changed];
    own -= std::min<std::uint64_t>(own, bytes);  // A program that closes our descriptor is taken for dead.
    if (label.pooled) break;
  }
}

void Ledger::set(Row row, std::size_t bytes) {
  const std::size_t before = book_->bytes[column_][row];
  bytes > before ? void(add(row, bytes - before, row, SIZE_MAX)) : subtract(row, before - bytes);
}

std::string Ledger::holder_of(Row row) { return book_->labels[row].holder; }

Holding Ledger::describe(Row row, std::size_t bytes) const {
  const Book::Label& label = book_->labels[row];
  return {label.gpu, label.holder, label.pooled, bytes, label.peak};
}

std::vector<Holding> Ledger::holdings(const std::string& gpu) {
  const Lock lock(*book_);
  std::vector<Holding> found;
  for (Row row = 0; row < book_->rows; ++row) {
    if (book_->labels[row].gpu == gpu) found.push_back(describe(row, book_->bytes[column_][row]));
  }
  return found;
}

std::vector<Holding> Ledger::read(const std::string& path) {
  std::unique_lock registry(registry_mutex());
  Ledger* const kept = open_ledgers().contains(path) ? open_ledgers()[path] : nullptr;
  registry.unlock();
  std::optional<Ledger> passing;
  Ledger& reader = kept ? *kept : passing.emplace(Ledger(path.c_str()));
  const OnExit close_file([&] {
    if (kept) return;
    munmap(reader.book_, sizeof(Book));
    close(reader.file_);
  });
  const Lock lock(*reader.book_);
  reader.forget_the_dead();
  std::vector<Holding> found;
  for (Row row = 0; row < reader.book_->rows; ++row)
    found.push_back(reader.describe(row, reader.sum_locked(row)));
  return found;
}

}  // namespace oakum
