// What compile.dump_dir gets.
#pragma once

#include "rhea/framework/base/file.h"
#include "rhea/framework/compile/fuser/group.h"

namespace rhea::fuser {

/// A file name that follows from the text.
std::string digest(std::string_view text);

/// If the group has a dump folder: <digest>.cu, and its nodes as <digest>.group.
void dump_group(const Group& group);

}  // namespace rhea::fuser
