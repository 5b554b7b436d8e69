#include "rhea/framework/parallel/options.h"

#include <charconv>

namespace rhea {
namespace {

/// Zero unless the option is a positive integer.
size_t block_interval(const std::string& option) {
  size_t interval = 0;
  const char* end = option.data() + option.size();
  return std::from_chars(option.data(), end, interval).ptr == end ? interval : 0;
}

}  // namespace

void RecomputeOptions::describe(Schema& s) {
  s.choice("mode", mode,
           {{"none", Mode::kNone}, {"selective", Mode::kSelective}, {"full", Mode::kFull}, {"auto", Mode::kAuto}},
           "Which activations are recomputed in the backward pass; `full` keeps only each block's input, and `auto` "
           "recomputes as little as training.memory_limit_gib allows");
  s.field("selective_ac_option", selective_option,
          "For `selective`: N recomputes every Nth block; `op` recomputes all norms and activations, and no product");
  s.require(selective_option == "op" || block_interval(selective_option) > 0, "selective_ac_option",
            "must be op or a positive integer, but is ", quote(selective_option));
  s.field("offload_inputs", offload_inputs,
          "A recomputed block's input waits for the backward pass in pinned host memory");
  s.require(!offload_inputs || mode == Mode::kAuto || (mode != Mode::kNone && !recomputes_ops()), "offload_inputs",
            "needs blocks that are recomputed, as with the mode full");
}

bool RecomputeOptions::recomputes_block(size_t index) const {
  if (mode == Mode::kAuto) return (index + 1) * auto_blocks / auto_of > index * auto_blocks / auto_of;
  if (mode != Mode::kSelective) return mode == Mode::kFull;
  const size_t interval = block_interval(selective_option);
  return interval > 0 && (index + 1) % interval == 0;
}

}  // namespace rhea
