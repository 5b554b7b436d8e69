#include "rhea/framework/compile/options.h"

#include <set>

namespace rhea {

void CompileOptions::describe(Schema& s) {
  s.toggle("cuda_graph", cuda_graph,
           "Replay the whole step as one CUDA graph; `auto` does so on a GPU unless the step reads from it");
  s.choices("passes", passes, {"transformer_block_bucketing"},
            "`transformer_block_bucketing` gathers and reduces a block's weights in one launch each, and prefetches "
            "the next block");
  // A build without the fuser knows its name, so that it can say what is missing.
  const Strings registered = compile_backends().names();
  std::set<std::string> names(registered.begin(), registered.end());
  names.insert("fuse");
  Strings choices{"auto"};
  choices.insert(choices.end(), names.begin(), names.end());
  std::string chosen = "auto";
  s.choice("backend", chosen, choices,
           "Runs the functions that plugins hand to rhea::compile; `auto` is `fuse` if it is built");
  if (chosen != "auto") functions.backend = chosen;
  s.field("strict", functions.strict,
          "Fail, instead of warning, when such a function calls an op that cannot be fused");
  s.field("dump_dir", functions.dump_dir, "A folder for their traces, fused groups, sources and compiler logs");
}

std::shared_ptr<CompileBackend> CompileOptions::backend(std::shared_ptr<Logger> logger) const {
  CompileSettings settings = functions;
  settings.logger = std::move(logger);
  return make_backend(settings);
}

}  // namespace rhea
