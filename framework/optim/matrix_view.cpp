#include "rhea/framework/optim/matrix_view.h"

#include <c10/util/accumulate.h>

#include "rhea/framework/base/error.h"

namespace rhea {

MatrixView::MatrixView(const Parameter& parameter, bool flatten) : matrix({0, 0}, {}) {
  const Shape& shape = parameter.layout().global_shape();
  const int64_t leading = flatten || shape.size() == 1 ? 0 : std::ssize(shape) - 2;
  leading_shape.assign(shape.begin(), shape.begin() + leading);
  std::vector<Cut> cuts;
  for (const Cut& cut : parameter.layout().cuts()) {
    if (cut.mesh.size() == 1) continue;
    if (cut.axis > leading && std::ssize(shape) > leading + 2)
      throw InputError(parameter.name, " cannot be flattened, because ", cut.mesh.name(), " cuts its axis ", cut.axis);
    if (cut.axis < leading) leading_cuts.push_back(cut);
    if (cut.axis >= leading) cuts.push_back({cut.axis - leading, cut.mesh});
  }
  matrix = Layout({shape[leading], c10::multiply_integers(shape.begin() + leading + 1, shape.end())}, cuts);
  const Shape& local = parameter.layout().box().sizes;
  local_count =
      parameter.layout().placement().is_here() ? c10::multiply_integers(local.begin(), local.begin() + leading) : 0;
}

}  // namespace rhea
