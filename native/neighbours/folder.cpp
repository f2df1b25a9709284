#include "neighbours/folder.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>
#include <random>
#include <set>
#include <utility>

#include "core/clock.hpp"
#include "core/error.hpp"
#include "core/on_exit.hpp"
#include "core/process.hpp"
#include "core/text.hpp"

namespace oakum::neighbours {
namespace {

namespace fs = std::filesystem;

// The number is the layout's, so that other releases pass each other by.
constexpr const char *kEntries = ".entries2", *kPipe = ".pipe2";
constexpr int kFlags = O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK;

struct Stored {
  Entry entry;
  std::uint64_t check;
};

std::uint64_t check_of(const Entry& entry) {
  std::uint64_t hash = 0xcbf29ce484222325;  // FNV-1a
  for (const char byte : std::string_view(reinterpret_cast<const char*>(&entry), sizeof entry)) {
    hash = (hash ^ static_cast<unsigned char>(byte)) * 0x100000001b3;
  }
  return hash;
}

// A forked child must not keep its parent's files alive. The registry's mutex guards the set.
std::set<int>& own_files = *new std::set<int>;
const int fork_handler = pthread_atfork(nullptr, nullptr, [] {
  for (const int file : own_files) close(file);
  own_files.clear();
});

int open_own(const std::string& path, int flags) {
  const std::lock_guard lock(registry_mutex());
  const int file = open(path.c_str(), O_RDWR | kFlags | flags, 0600);
  if (file >= 0) own_files.insert(file);
  return file;
}

void close_own(int file) {
  const std::lock_guard lock(registry_mutex());
  if (own_files.erase(file)) close(file);
}

std::string path_of(std::uint64_t id) { return join(folder_path(), "/", std::hex, id); }

std::uint64_t new_id() {
  std::random_device source;
  return std::uniform_int_distribution<std::uint64_t>(1, INT64_MAX)(source);
}

void read_file(fs::path path, std::vector<Entry>& entries) {
  const int file = open(path.c_str(), O_RDONLY | kFlags);
  if (file < 0) return;
  const OnExit done([&] { close(file); });
  if (flock(file, LOCK_SH | LOCK_NB) == 0) {
    unlink(path.c_str());
    unlink(path.replace_extension(kPipe).c_str());
    return;
  }
  const auto is_whole = [](const Stored& each) { return each.check == check_of(each.entry); };
  // A read can meet a write half-way.
  for (int tries = 0; tries < 5; ++tries, pause_for(0.001)) {
    std::vector<Stored> stored(kMaxGpus);
    stored.resize(std::max<ssize_t>(0, pread(file, stored.data(), kMaxGpus * sizeof(Stored), 0)) /
                  sizeof(Stored));
    if (!std::ranges::all_of(stored, is_whole)) continue;
    for (const Stored& each : stored) entries.push_back(each.entry);
    return;
  }
}

}  // namespace

std::string folder_path() {
  const char* named = std::getenv("OAKUM_NEIGHBOURS");
  return named && !tidied(named).empty() ? named : join("/dev/shm/oakum-", geteuid());
}

std::string folder_problem() {
  const std::string path = folder_path();
  if (!path.starts_with('/')) return join("OAKUM_NEIGHBOURS must be an absolute path, not ", in_quotes(path));
  struct stat found{};
  if ((mkdir(path.c_str(), 0700) != 0 && errno != EEXIST) || lstat(path.c_str(), &found) != 0)
    return join(path, " cannot be made (", std::strerror(errno), ")");
  if (!S_ISDIR(found.st_mode) || found.st_uid != geteuid() || (found.st_mode & 077))
    return join(path, " is not a folder that only this user can open");
  return "";
}

std::vector<Entry> read_entries() {
  std::vector<Entry> entries;
  if (!folder_problem().empty()) return entries;
  std::error_code problem;
  for (fs::directory_iterator next(folder_path(), problem), end; !problem && next != end;
       next.increment(problem)) {
    if (next->path().extension() == kEntries) read_file(next->path(), entries);
  }
  return entries;
}

void send(std::uint64_t id, const Message& message) {
  // As a reader too, so that one who dies just now raises no SIGPIPE here.
  const int pipe = open((path_of(id) + kPipe).c_str(), O_RDWR | kFlags);
  if (pipe < 0) return;
  [[maybe_unused]] const ssize_t dropped_if_full = write(pipe, &message, sizeof message);
  close(pipe);
}

Listing::Listing(bool listens) : id(new_id()), listens_(listens), pid_(getpid()) {}

// The file gets its name once it is locked, or a reader would take it for a dead process's.
void Listing::open_files() {
  close_files();
  if (!folder_problem().empty()) return;
  path_ = path_of(id);
  const std::string pipe = path_ + kPipe;
  if (listens_ && mkfifo(pipe.c_str(), 0600) == 0) pipe_ = open_own(pipe, 0);
  file_ = open_own(path_, O_CREAT | O_TRUNC);
  if (file_ < 0 || flock(file_, LOCK_EX) != 0 || rename(path_.c_str(), (path_ + kEntries).c_str()) != 0)
    close_files();
}

void Listing::close_files() {
  if (path_.empty()) return;
  for (const char* ending : {kEntries, kPipe, ""}) unlink((path_ + ending).c_str());
  close_own(std::exchange(file_, -1));
  close_own(pipe_.exchange(-1));
  path_.clear();
}

void Listing::publish(std::vector<Entry> entries) {
  if (pid_ != getpid()) return;
  const std::lock_guard lock(mutex_);
  if (is_withdrawn_) return;
  const auto exists = [&](const char* ending) { return access((path_ + ending).c_str(), F_OK) == 0; };
  if (path_.empty() || !exists(kEntries) || (listens_ && !exists(kPipe))) open_files();
  std::vector<Stored> stored;
  for (Entry& each : entries) {
    each.id = id;
    each.pid = pid_;
    each.updated = seconds_now();
    stored.push_back({each, check_of(each)});
  }
  const auto size = static_cast<ssize_t>(stored.size() * sizeof(Stored));
  if (file_ >= 0 && (pwrite(file_, stored.data(), size, 0) != size || ftruncate(file_, size) != 0))
    close_files();
}

void Listing::withdraw() {
  if (pid_ != getpid()) return;
  const std::lock_guard lock(mutex_);
  is_withdrawn_ = true;
  close_files();
}

std::vector<Message> Listing::receive() {
  const std::lock_guard lock(mutex_);
  std::vector<Message> messages(1024);  // All that a pipe holds.
  const ssize_t size = pipe_ < 0 ? 0 : read(pipe_, messages.data(), messages.size() * sizeof(Message));
  messages.resize(size > 0 && size % sizeof(Message) == 0 ? size / sizeof(Message) : 0);
  return messages;
}

}  // namespace oakum::neighbours
