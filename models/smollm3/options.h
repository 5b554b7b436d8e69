#pragma once

#include <algorithm>

#include "rhea/models/llama/options.h"

namespace rhea::smollm3 {

struct Options : llama::Options {
  std::optional<int64_t> no_rope_interval = 4;
  Shape layers_without_rope;

  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): a family has its own keys.
  void describe(Schema& s) {
    llama::Options::describe(s);
    s.field("layers_without_rope", layers_without_rope,
            "The layers, counted from 0, that do not rotate queries and keys")
        .in_half_open(0, static_cast<double>(n_layers));
    s.field("no_rope_interval", no_rope_interval, "Nor does the last of every this many layers").at_least(1);
  }

  bool has_rope(int64_t layer) const {
    return !(no_rope_interval && (layer + 1) % *no_rope_interval == 0) &&
           std::ranges::count(layers_without_rope, layer) == 0;
  }
};

}  // namespace rhea::smollm3
