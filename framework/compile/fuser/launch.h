#pragma once

#include "rhea/framework/compile/fuser/group.h"

namespace rhea::fuser {

/// Queues the group's kernel on the current stream, compiling it if this process has not yet.
void launch(const Group& group);

}  // namespace rhea::fuser
