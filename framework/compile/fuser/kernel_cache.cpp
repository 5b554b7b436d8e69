#include "rhea/framework/compile/fuser/kernel_cache.h"

#include "rhea/framework/base/bytes.h"
#include "rhea/framework/base/crc32c.h"
#include "rhea/framework/compile/fuser/group.h"

#if RHEA_WITH_CUDA
#include <nvrtc.h>

namespace rhea::fuser {
namespace {

void check(nvrtcResult status) {
  if (status != NVRTC_SUCCESS) throw Error("NVRTC failed: ", nvrtcGetErrorString(status));
}

/// A cache file is a checksum, what was compiled, and the code. Anything else counts as missing.
std::string cached_code(const fs::path& path, const std::string& key) {
  try {
    const std::string bytes = read_text(path, INT32_MAX);
    const auto checksum = read_at<uint32_t>(bytes, 0);
    const std::string_view content = std::string_view(bytes).substr(sizeof(checksum));
    return checksum == crc32c(content) && content.starts_with(key) ? std::string(content.substr(key.size())) : "";
  } catch (const InputError&) {
    return "";
  }
}

std::string run_nvrtc(const std::string& source, const std::vector<const char*>& options, const std::string& dump_dir) {
  nvrtcProgram program = nullptr;
  check(nvrtcCreateProgram(&program, source.c_str(), "fused.cu", 0, nullptr, nullptr));
  const std::shared_ptr<void> owner(nullptr, [&](void* /*unused*/) { nvrtcDestroyProgram(&program); });
  const nvrtcResult status = nvrtcCompileProgram(program, static_cast<int>(options.size()), options.data());
  const auto fetch = [&](const auto& get_size, const auto& get) {
    size_t size = 0;
    check(get_size(program, &size));
    std::string bytes(size, '\0');
    check(get(program, bytes.data()));
    return bytes;
  };
  std::string log = fetch(nvrtcGetProgramLogSize, nvrtcGetProgramLog);
  std::erase(log, '\0');
  if (!dump_dir.empty()) replace_file(fs::path(dump_dir) / (digest(source) + ".log"), log);
  if (status != NVRTC_SUCCESS) throw Error("a fused kernel does not compile; compile.backend=eager avoids it.\n", log);
  return fetch(nvrtcGetCUBINSize, nvrtcGetCUBIN);
}

}  // namespace

std::string machine_code(const std::string& source, int capability, const std::string& dump_dir) {
  const std::string target = str("--gpu-architecture=sm_", capability);
  const std::vector<const char*> options{target.c_str(),      "--std=c++17",
                                         "--minimal",         "--device-as-default-execution-space",
                                         "--prec-sqrt=false", "--ptxas-options=--verbose"};
  int major = 0;
  int minor = 0;
  check(nvrtcVersion(&major, &minor));
  const std::string key = str(major, ".", minor, join({options.begin(), options.end()}), source);
  const fs::path path = cache_folder() / "kernels" / digest(key);
  const bool has_cache = !cache_folder().empty();
  if (std::string code = has_cache && dump_dir.empty() ? cached_code(path, key) : ""; !code.empty()) return code;

  std::string code = run_nvrtc(source, options, dump_dir);
  try {
    if (has_cache) replace_file(path, to_bytes(crc32c(key + code)) + key + code);
  } catch (const std::runtime_error&) {
    return code;  // A cache that cannot be written only costs time.
  }
  return code;
}

}  // namespace rhea::fuser
#else
std::string rhea::fuser::machine_code(const std::string& /*source*/, int /*capability*/,
                                      const std::string& /*dump_dir*/) {
  throw Error("this rhea is built without CUDA");
}
#endif
