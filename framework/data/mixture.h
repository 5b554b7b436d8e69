#pragma once

#include "rhea/framework/data/source.h"

namespace rhea {

struct Ingredient {
  std::string name;
  std::shared_ptr<DataSource> source;
  double weight;
};

/// Interleaves sources so that each has its share of any run of samples, to within a few. Each is read in its own
/// order.
std::shared_ptr<DataSource> mix(std::vector<Ingredient> ingredients);

}  // namespace rhea
