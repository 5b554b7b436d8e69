#include "rhea/framework/metrics/norms.h"

#include <ATen/ATen.h>

#include "rhea/framework/base/error.h"

namespace rhea {
namespace {

constexpr double kTiny = 1e-20;

/// What the norms are made of.
class Measures {
 public:
  explicit Measures(const Tensor& matrix)
      : rows(static_cast<double>(matrix.size(0))), columns(static_cast<double>(matrix.size(-1))), matrix_(matrix) {
    const auto [low, high] = matrix.aminmax();
    largest_entry = at::maximum(low.abs(), high.abs()).item<double>();
    const Tensor row_norms = matrix.dim() == 1 ? matrix.abs() : at::linalg_vector_norm(matrix, 2, 1);
    largest_row = row_norms.max().item<double>();
    largest_column = matrix.dim() == 1 ? largest_row : at::linalg_vector_norm(matrix, 2, 0).max().item<double>();
    frobenius = row_norms.to(at::kDouble).norm().item<double>();
  }

  /// In rising order, on the CPU.
  const Tensor& singular_values() {
    if (!singular_values_.defined()) {
      singular_values_ =
          (matrix_.dim() == 1 ? matrix_.abs().to(at::kDouble).msort() : at::linalg_eigvalsh(gram()).clamp_min(0).sqrt())
              .cpu();
    }
    return singular_values_;
  }
  double largest_singular_value() { return singular_values()[-1].item<double>(); }

  double rows, columns, largest_entry, largest_row, largest_column, frobenius;

 private:
  Tensor gram() const {
    constexpr int64_t kChunkElements = int64_t{1} << 25;
    const Tensor tall = rows >= columns ? matrix_ : matrix_.t();
    Tensor sum = tall.new_zeros({tall.size(1), tall.size(1)}, at::kDouble);
    for (const Tensor& chunk : tall.split(ceil_div(kChunkElements, tall.size(1)))) {
      const Tensor wide = chunk.to(at::kDouble);
      sum.addmm_(wide.t(), wide);
    }
    return sum;
  }

  Tensor matrix_, singular_values_;
};

double effective_rank(Measures& m) {
  const Tensor shares = (m.singular_values() / (m.singular_values().sum() + kTiny)).clamp_min(kTiny);
  return std::exp(-(shares * shares.log()).sum().item<double>());
}

struct Norm {
  const char* name;
  double (*of)(Measures&);
};

constexpr Norm kNorms[] = {
    {"rms_to_rms", [](Measures& m) { return m.largest_singular_value() * std::sqrt(m.columns / m.rows); }},
    {"l1_to_rms", [](Measures& m) { return m.largest_column / std::sqrt(m.rows); }},
    {"rms_to_inf", [](Measures& m) { return m.largest_row * std::sqrt(m.columns); }},
    {"supremum", [](Measures& m) { return m.largest_entry; }},
    {"condition_number",
     [](Measures& m) {
       return std::max(kTiny, m.largest_singular_value() / (m.singular_values()[0].item<double>() + kTiny));
     }},
    {"frobenius_norm", [](Measures& m) { return m.frobenius; }},
    {"average_entry_size", [](Measures& m) { return m.frobenius / std::sqrt(m.rows * m.columns); }},
    {"stable_rank",
     [](Measures& m) {
       return std::max(kTiny, m.frobenius * m.frobenius / (std::pow(m.largest_singular_value(), 2) + kTiny));
     }},
    {"effective_rank", effective_rank},
};

}  // namespace

const Strings& norm_names() {
  static const Strings names = [] {
    Strings all;
    for (const Norm& norm : kNorms) all.emplace_back(norm.name);
    return all;
  }();
  return names;
}

std::vector<double> matrix_norms(const Tensor& matrix, const Strings& names) {
  Measures measures(matrix);
  std::vector<double> values;
  for (const std::string& name : names) {
    const Norm* norm = std::ranges::find(kNorms, name, &Norm::name);
    if (norm == std::end(kNorms)) throw Error("there is no norm ", quote(name));
    values.push_back(std::isfinite(measures.largest_entry) ? norm->of(measures) : NAN);
  }
  return values;
}

}  // namespace rhea
