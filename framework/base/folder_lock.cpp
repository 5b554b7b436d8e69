#include "rhea/framework/base/folder_lock.h"

#include <unistd.h>

#include <condition_variable>
#include <csignal>
#include <fstream>
#include <random>

#include "rhea/framework/base/crc32c.h"
#include "rhea/framework/base/error.h"

namespace rhea {
namespace {

using Seconds = std::chrono::duration<double>;

constexpr std::string_view kLockPrefix = ".lock-";
constexpr int kRenewalsInALease = 10;

/// Empty if the file cannot be read.
std::string first_line(const fs::path& path) {
  std::string line;
  std::getline(std::ifstream(path), line);
  return line;
}

/// Equal for two processes only if they see the same process ids: under one running kernel, and in one container.
std::string process_space() {
  std::error_code missing;
  return str(crc32c(first_line("/proc/sys/kernel/random/boot_id")), "x",
             crc32c(fs::read_symlink("/proc/self/ns/pid", missing).string()));
}

/// When a process started, which tells it from a later one with its id. "ended" for a zombie, and empty if /proc does
/// not show it.
std::string start_of(int process) {
  constexpr size_t kStartTime = 19;  // Among the fields after the name. The first of those is the state.
  const std::string status = first_line(str("/proc/", process, "/stat"));
  if (status.empty()) return "";
  const Strings fields = split(status.substr(status.rfind(')') + 2), ' ');
  return fields.at(0) == "Z" ? "ended" : fields.at(kStartTime);
}

}  // namespace

FolderLock::FolderLock(fs::path folder, double lease_seconds)
    : folder_(std::move(folder)),
      file_(fs::absolute(folder_) /
            str(kLockPrefix, process_space(), "-", getpid(), "-", start_of(getpid()), "-", std::random_device()())),
      lease_seconds_(lease_seconds),
      process_(getpid()) {
  claim();
  renewer_ = std::make_unique<std::jthread>([this](const std::stop_token& stop) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any never;
    // Closing the file is what makes NFS show a write to other hosts. This mode never creates it.
    for (int64_t count = 0; !stop.stop_requested(); ++count) {
      std::ofstream(file_, std::ios::in) << count;
      never.wait_for(lock, stop, Seconds(lease_seconds_ / kRenewalsInALease), [] { return false; });
    }
  });
}

FolderLock::~FolderLock() {
  if (getpid() != process_) {  // A forked child has neither the lock nor the thread.
    [[maybe_unused]] const std::jthread* const parents = renewer_.release();
    return;
  }
  renewer_.reset();
  std::error_code ignored;  // The next claimant will find that this process has ended.
  fs::remove(file_, ignored);
}

void FolderLock::confirm() const {
  if (!fs::exists(file_)) claim();
}

void FolderLock::claim() const {
  std::error_code problem;
  fs::create_directories(file_.parent_path(), problem);
  if (problem) throw InputError("cannot create ", quote(folder_.string()), ": ", problem.message());
  if (!std::ofstream(file_))
    throw InputError("cannot write to ", quote(folder_.string()), ": ", std::generic_category().message(errno));
  for (const fs::path& other : std::vector<fs::path>(fs::directory_iterator(file_.parent_path()), {})) {
    if (other == file_ || !other.filename().string().starts_with(kLockPrefix)) continue;
    const bool is_taken = is_alive(other);
    fs::remove(is_taken ? file_ : other, problem);
    if (is_taken) throw InputError("another job is running in ", quote(folder_.string()));
  }
}

bool FolderLock::is_alive(const fs::path& other) const {
  const Strings name = split(other.filename().string().substr(kLockPrefix.size()), '-');
  if (int process = 0; name.size() > 2 && name[0] == process_space() && std::istringstream(name[1]) >> process) {
    const std::string start = start_of(process);
    return start.empty() ? kill(process, 0) == 0 || errno == EPERM : start == name[2];
  }
  const std::string before = first_line(other);
  for (int look = 0; look < kRenewalsInALease && fs::exists(other); ++look) {
    std::ofstream(file_) << "waiting " << look;  // A claimant that watches this one sees it live, too.
    std::this_thread::sleep_for(Seconds(lease_seconds_ / kRenewalsInALease));
    if (first_line(other) != before) return fs::exists(other);
  }
  return false;
}

}  // namespace rhea
