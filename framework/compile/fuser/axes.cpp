#include "rhea/framework/compile/fuser/axes.h"

#include "rhea/framework/compile/fuser/source.h"

namespace rhea::fuser {

Axes::Axes(const Group& group) {
  for (const Expr& node : loads_of(group.values())) operands.push_back(node->tensor);
  for (const Group::Result& result : group.results) operands.push_back(result.target);
  strides.resize(operands.size());
  const Shape& domain = group.domain;
  const bool keeps_columns = group.reduces() || group.sums_rows() || domain.back() == 1;
  for (int64_t back = 1; back <= std::ssize(domain); ++back) {
    const int64_t size = domain[domain.size() - back];
    const auto stride = [&](size_t t) {
      return back > operands[t].dim() || operands[t].size(-back) == 1 ? 0 : operands[t].stride(-back);
    };
    bool merges = sizes.size() > (keeps_columns ? 1 : 0) && sizes.back() * size <= kLongestAxis;
    for (size_t t = 0; merges && t < operands.size(); ++t) merges = stride(t) == strides[t].back() * sizes.back();
    if (merges || (size == 1 && back > 1)) {
      sizes.back() *= size;
      continue;
    }
    sizes.push_back(size);
    for (size_t t = 0; t < operands.size(); ++t) strides[t].push_back(stride(t));
  }
  if (sizes.size() > 1) return;
  sizes.push_back(1);
  for (Shape& steps : strides) steps.push_back(0);
}

}  // namespace rhea::fuser
