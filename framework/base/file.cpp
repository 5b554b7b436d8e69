#include "rhea/framework/base/file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>
#include <random>
#include <utility>

#include "rhea/framework/base/error.h"

namespace rhea {
namespace {

constexpr mode_t kPermissions = 0666;

template <class Exception>
[[noreturn]] void fail(std::string_view verb, const fs::path& path) {
  const int error = errno;
  throw Exception("cannot ", verb, " ", quote(path.string()), ": ", std::strerror(error));
}

}  // namespace

File File::open(const fs::path& path) {
  const int descriptor = ::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) fail<InputError>("read", path);
  return {path, descriptor};
}

File File::create(const fs::path& path) {
  const int descriptor = ::open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, kPermissions);
  if (descriptor < 0) fail<Error>("write", path);
  return {path, descriptor};
}

File::File(File&& other) noexcept : path_(std::move(other.path_)), descriptor_(std::exchange(other.descriptor_, -1)) {}

File::~File() {
  if (descriptor_ >= 0) close(descriptor_);
}

int64_t File::size() const {
  struct stat status{};
  if (fstat(descriptor_, &status) != 0) fail<InputError>("read", path_);
  return status.st_size;
}

void File::read(int64_t offset, std::span<char> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = pread(descriptor_, bytes.data(), bytes.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail<InputError>("read", path_);
    if (count == 0) throw InputError(path_.string(), " is cut short");
    bytes = bytes.subspan(count);
    offset += count;
  }
}

std::string File::read(int64_t offset, int64_t count) const {
  if (count > size() - offset) throw InputError(path_.string(), " is cut short");
  std::string bytes(count, '\0');
  read(offset, bytes);
  return bytes;
}

void File::write(std::string_view bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = ::write(descriptor_, bytes.data(), bytes.size());
    if (count < 0 && errno != EINTR) fail<Error>("write", path_);
    bytes.remove_prefix(std::max<ssize_t>(count, 0));
  }
}

void File::sync() const {
  if (fsync(descriptor_) != 0 && errno != EINVAL) fail<Error>("write", path_);  // Some systems cannot sync a folder.
}

std::string read_text(const fs::path& path, int64_t most_bytes) {
  const File file = File::open(path);
  if (file.size() > most_bytes) {
    throw InputError(path.string(), " has ", with_commas(file.size()), " bytes; the limit is ",
                     with_commas(most_bytes));
  }
  return file.read(0, file.size());
}

void write_durably(const fs::path& path, std::string_view bytes) {
  const File file = File::create(path);
  file.write(bytes);
  file.sync();
}

void rename_durably(const fs::path& from, const fs::path& to) {
  File::open(from).sync();
  if (::rename(from.c_str(), to.c_str()) != 0) fail<Error>("write", to);
  File::open(fs::absolute(to).parent_path()).sync();
}

void replace_file(const fs::path& path, std::string_view bytes) {
  std::random_device entropy;
  const fs::path unfinished = str(path.string(), ".", entropy(), entropy());
  fs::create_directories(path.parent_path());
  File::create(unfinished).write(bytes);
  fs::rename(unfinished, path);
}

fs::path cache_folder() {
  for (const auto& [name, rest] :
       {std::pair{"RHEA_CACHE_DIR", ""}, {"XDG_CACHE_HOME", "rhea"}, {"HOME", ".cache/rhea"}}) {
    if (const char* folder = std::getenv(name); folder != nullptr && *folder != '\0') return fs::path(folder) / rest;
  }
  return {};
}

fs::path next_numbered(const fs::path& parent) {
  int number = 1;
  while (fs::exists(parent / std::to_string(number))) ++number;
  return parent / std::to_string(number);
}

MappedFile::MappedFile(const std::filesystem::path& path) {
  std::error_code problem;
  size_ = std::filesystem::file_size(path, problem);
  if (problem) throw InputError("cannot read ", quote(path.string()), ": ", problem.message());
  if (size_ == 0) return;
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  void* address = descriptor < 0 ? MAP_FAILED : mmap(nullptr, size_, PROT_READ, MAP_SHARED, descriptor, 0);
  const int error = errno;
  if (descriptor >= 0) close(descriptor);
  if (address == MAP_FAILED) throw InputError("cannot read ", quote(path.string()), ": ", std::strerror(error));
  data_.reset(static_cast<char*>(address), [size = size_](char* data) { munmap(data, size); });
}

}  // namespace rhea
