#include "rhea/framework/base/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "rhea/framework/base/error.h"

namespace rhea {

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
