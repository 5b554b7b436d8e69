#pragma once

#include <string>

namespace rhea::fuser {

/// Machine code for a compute capability such as 90: from the disk cache, or else from NVRTC, which needs no GPU.
/// With a dump folder it always compiles, so that the compiler's log is there too.
std::string machine_code(const std::string& source, int capability, const std::string& dump_dir);

}  // namespace rhea::fuser
