// Files whose every failure is an Error that names the path and the reason.
#pragma once

#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>

namespace rhea {

namespace fs = std::filesystem;

class File {
 public:
  /// Throws InputError.
  static File open(const fs::path& path);

  /// Never overwrites.
  static File create(const fs::path& path);

  File(File&& other) noexcept;
  File& operator=(File&& other) = delete;
  ~File();

  const fs::path& path() const { return path_; }
  int64_t size() const;

  /// Throws InputError unless all the bytes are there.
  void read(int64_t offset, std::span<char> bytes) const;
  std::string read(int64_t offset, int64_t count) const;

  void write(std::string_view bytes) const;

  /// Returns once the bytes, or a folder's entries, are on the disk.
  void sync() const;

 private:
  File(fs::path path, int descriptor) : path_(std::move(path)), descriptor_(descriptor) {}

  fs::path path_;
  int descriptor_;
};

/// Throws InputError for a file of more than `most_bytes`, before reading it.
std::string read_text(const fs::path& path, int64_t most_bytes);

/// Creates a file and syncs it.
void write_durably(const fs::path& path, std::string_view bytes);

/// Moves a file or folder in one step that a power cut cannot undo.
void rename_durably(const fs::path& from, const fs::path& to);

/// Writes a file whole or not at all, even while other processes write it too. It creates the folders above it.
void replace_file(const fs::path& path, std::string_view bytes);

/// Where rhea keeps what only saves time. Empty if the environment names no such place.
fs::path cache_folder();

/// `parent`/1, or the first higher number that does not exist.
fs::path next_numbered(const fs::path& parent);

/// A file's bytes, read-only and paged in on demand. Copies share the mapping.
class MappedFile {
 public:
  explicit MappedFile(const std::filesystem::path& path);

  std::string_view bytes() const { return {data_.get(), size_}; }

 private:
  std::shared_ptr<char> data_;
  size_t size_ = 0;
};

}  // namespace rhea
