#include "rhea/framework/nn/matmul/lora.h"

#include <ATen/ATen.h>

#include "rhea/framework/base/error.h"
#include "rhea/kernels/activation/activation.h"
#include "rhea/kernels/embedding/embedding.h"
#include "rhea/kernels/gemm/dense/matmul.h"
#include "rhea/kernels/gemm/grouped/grouped_matmul.h"
#include "rhea/kernels/gemm/low_rank/low_rank.h"

namespace rhea {

std::pair<std::string, std::string> adapter_names(std::string_view name) {
  if (constexpr std::string_view kLast = ".weight"; name.ends_with(kLast)) name.remove_suffix(kLast.size());
  return {str(name, ".lora_A.weight"), str(name, ".lora_B.weight")};
}

// As in peft, B starts at zero, so that the model starts as its base, and A is uniform within 1 / sqrt(inputs).
std::unique_ptr<Adapter> Adapter::of(const Context& context, Weight& base, const std::vector<ParameterSpec>& specs) {
  std::vector<ParameterSpec> all_a;
  std::vector<ParameterSpec> all_b;
  std::vector<Rows> rows;
  int64_t end = 0;
  for (size_t i = 0; i < specs.size(); ++i) {
    const ParameterSpec& spec = specs[i];
    const int64_t count = base.parameters()[i].layout().outer().box().sizes[0];
    end += count;
    const bool is_matrix = spec.role == Role::kMatrix && spec.shape.size() == 2 && !spec.by_expert;
    const bool is_expert = spec.role == Role::kExpert && spec.shape.size() == 3 && specs.size() == 1;
    if ((!is_matrix && !is_expert) || spec.in_float32 || !context.tuning.adapts(spec.name)) continue;
    const double bound = 1 / std::sqrt(static_cast<double>(spec.shape.back()));
    ParameterSpec a{.shape = spec.shape, .role = spec.role, .init = Init::uniform(-bound, bound), .is_adapter = true};
    ParameterSpec b{.shape = spec.shape, .role = spec.role, .is_adapter = true};
    std::tie(a.name, b.name) = adapter_names(spec.name);
    a.shape.end()[-2] = b.shape.back() = context.tuning.lora.rank;
    (spec.tp_axis == 0 ? b : a).tp_axis = spec.tp_axis;
    all_a.push_back(a);
    all_b.push_back(b);
    if (is_matrix) rows.push_back({end - count, count});
  }
  if (all_a.empty()) return nullptr;
  if (context.dtype == at::kHalf)  // Rounding to fp16 first would change the base's fingerprint.
    throw InputError("lora.rank needs training.mixed_precision_param bfloat16 or float32");
  return std::unique_ptr<Adapter>(new Adapter(context, base, all_a, all_b, std::move(rows)));
}

Adapter::Adapter(const Context& context, Weight& base, const std::vector<ParameterSpec>& a,
                 const std::vector<ParameterSpec>& b, std::vector<Rows> rows)
    : base_(base),
      a_(context, a),
      b_(context, b),
      rows_(std::move(rows)),
      rank_(context.tuning.lora.rank),
      scale_(context.tuning.lora.scale()) {}

Tensor Adapter::delta() {
  const Tensor a = a_.tensor();
  const Tensor b = b_.tensor() * scale_;
  if (rows_.empty()) return b.bmm(a);
  Tensor sum = a.new_zeros(base_.memory().sizes());
  for (int64_t pair = 0, row = 0; const auto [first, count] : rows_) {
    const Tensor own_b = b.narrow(0, std::exchange(row, row + count), count);
    sum.narrow(0, first, count).copy_(own_b.mm(a.narrow(0, pair++ * rank_, rank_)));
  }
  return sum;
}

std::vector<std::pair<Tensor, Tensor>> Adapter::blocks(const Tensor& diagonal, const Tensor& b) const {
  std::vector<Rows> rows = rows_;
  for (int64_t i = 0; rows_.empty() && i < diagonal.size(2) / rank_; ++i) rows.push_back({i * b.size(1), b.size(1)});
  const Tensor grouped = b.view({diagonal.size(0), b.numel() / diagonal.size(0) / rank_, rank_});
  std::vector<std::pair<Tensor, Tensor>> pairs;
  pairs.reserve(rows.size());
  for (int64_t pair = 0, row = 0; const auto [first, count] : rows) {
    pairs.emplace_back(diagonal.narrow(1, first, count).narrow(2, pair++ * rank_, rank_),
                       grouped.narrow(1, std::exchange(row, row + count), count));
  }
  return pairs;
}

Tensor Adapter::a(int64_t groups) const { return a_.value().view({groups, -1, a_.memory().size(-1)}); }

Tensor Adapter::scaled_b(int64_t groups) const {
  const auto rows_of = [&](const Weight& weight) { return weight.memory().flatten(0, -2).size(0) / groups; };
  const Shape shape{groups, rows_of(base_), rows_of(a_)};
  const Tensor& all = b_.value();
  if (all.numel() == c10::multiply_integers(shape)) return (scale_ == 1 ? all : all * scale_).view(shape);  // One pair.
  Tensor diagonal = all.new_zeros(shape);
  for (auto& [block, b] : blocks(diagonal, all)) at::mul_out(block, b, scale_);
  return diagonal;
}

Tensor Adapter::backward_of_b(const Tensor& grad_y, const Tensor& u) {
  const Tensor& b = b_.value();
  Tensor grad_u = at::empty_like(u);
  const Tensor grad_b = at::empty_like(b, at::kFloat);
  for (int64_t pair = 0, row = 0; const auto [first, count] : rows_) {
    const auto own = [&, count = count](const Tensor& left, const Tensor& right) {
      return kernels::LowRank{left.narrow(1, pair * rank_, rank_), right.narrow(0, row, count)};
    };
    kernels::low_rank_gradients_into(own(grad_u, grad_b), grad_y.narrow(1, first, count), own(u, b), scale_);
    ++pair;
    row += count;
  }
  b_.add_gradient(grad_b);
  return grad_u;
}

void Adapter::backward_of_a(const Tensor& grad_u, const Tensor& x) {
  a_.defer_gradient({grad_u, x}, [](const Tensors& kept, const Weight::GradientTarget& target) {
    kernels::matmul_into(target.buffer, kept[0].t(), kept[1], target.accumulate);
  });
}

Tensor Adapter::backward_of_experts(const Tensor& grad_y, const Tensor& x, const Tensor& ends) {
  const int64_t groups = ends.size(0);
  Tensor grad_u = kernels::grouped_matmul(grad_y, scaled_b(groups), ends);
  const auto write_a = [groups, ends](const Tensors& kept, const Weight::GradientTarget& target) {
    const Tensor out = target.buffer.view({groups, kept[0].size(1), kept[1].size(1)});
    kernels::grouped_outer_into(out, kept[0], kept[1], ends, target.accumulate);
  };
  const auto write_b = [this, groups, ends](const Tensors& kept, const Weight::GradientTarget& target) {
    const Tensor diagonal = kept[0].new_empty({groups, kept[0].size(1), kept[1].size(1)}, at::kFloat);
    kernels::grouped_outer_into(diagonal, kept[0], kept[1], ends, /*accumulate=*/false);
    for (auto& [block, grad] : blocks(diagonal, target.buffer))
      target.accumulate ? grad.add_(block, scale_) : at::mul_out(grad, block, scale_);
  };
  a_.defer_gradient({grad_u, x}, write_a);
  b_.defer_gradient({grad_y, kernels::grouped_matmul(x, a(groups).mT(), ends)}, write_b);
  return grad_u;
}

namespace {

/// An operand that goes on to the matmul inside is in that one's form. A transposed one serves only the adapters'
/// gradients, and is a view in the compute dtype. Either form of x has u as `projected`.
class LoraMatmul final : public Matmul {
 public:
  LoraMatmul(Weight& weight, std::unique_ptr<Matmul> inner)
      : Matmul(weight), inner_(std::move(inner)), adapter_(*weight.adapter()) {
    adapter_.is_in_linear = true;
  }

  bool needs_input() const override { return true; }
  Activation input_from(const InputKernel& kernel) const override { return inner().input_from(kernel); }
  Operands gradient(const Tensor& grad) const override { return {inner().gradient(grad).plain, {grad.t()}}; }

  Tensor forward(const Operand& x, const OptionalTensor& bias) const override {
    return plus(x, inner().weight(/*transposed=*/false), forward_term(x), {.bias = bias, .is_forward = true});
  }

  Tensor backward(const Operands& grad, Operand transposed_x) const override {
    const kernels::LowRank term = backward_term(grad, transposed_x.projected);
    adapter_.backward_of_a(term.left, transposed_x.values.t());
    return plus(grad.plain, inner().weight(/*transposed=*/true), term, {});
  }

  Units gated(const Operand& x, Nonlinearity f, const Matmul& next) const override {
    const Operand matrix = inner().weight(/*transposed=*/false);
    const kernels::LowRank term = forward_term(x);
    std::optional<kernels::GatedProduct> units = kernels::gated_matmul_plus(x, matrix, term, f);
    if (!units) {
      const Tensor gate_up = plus(x, matrix, term, {.is_forward = true});
      units = {gate_up, kernels::activate(gate_up, {.function = f})};
    }
    return {units->gate_up, next.input(units->hidden).plain, units->hidden};
  }

  Operands gated_backward(const Operands& grad, Nonlinearity f, const Matmul& first, const Tensor& gate_up,
                          const Operand& kept) const override {
    const Operand matrix = inner().weight(/*transposed=*/true);
    const kernels::LowRank term = backward_term(grad, kept.projected);
    OptionalTensor remade;
    if (!kept.values.defined()) remade = gate_up.new_empty({gate_up.size(0), gate_up.size(1) / 2});
    OptionalTensor result = kernels::gated_matmul_backward_plus(grad.plain, matrix, term, gate_up, f, remade);
    if (!result) {
      result = kernels::activate_backward(plus(grad.plain, matrix, term, {}), gate_up, {.function = f}).x;
      if (remade) remade = kernels::activate(gate_up, {.function = f});
    }
    adapter_.backward_of_a(term.left, remade.value_or(kept.values));
    return first.gradient(*result);
  }

 private:
  const Matmul& inner() const { return inner_->for_pass(); }

  MatmulInput prepare(const Activation& x) const override {
    const Tensor values = x.values();
    const Tensor u = kernels::matmul(values.detach(), adapter_.a(1)[0].t());
    const Operand plain = inner().input(x).plain;
    return {{plain.values, plain.range, u}, values, [u](const Tensor& saved) { return Operand{saved.t(), {}, u}; }};
  }

  kernels::LowRank forward_term(const Operand& x) const { return {x.projected, adapter_.scaled_b(1)[0]}; }

  /// It also adds dB.
  kernels::LowRank backward_term(const Operands& grad, const Tensor& u) const {
    return {adapter_.backward_of_b(grad.transposed.values.t(), u), adapter_.a(1)[0].t()};
  }

  /// a b^T + term. The single kernel sums quantized operands with fewer bits, which only the forward pass may.
  Tensor plus(const Operand& a, const Operand& b, const kernels::LowRank& term, const Sum& sum) const {
    const bool may_fuse = !sum.bias && (sum.is_forward || !a.range.defined());
    if (OptionalTensor fused = may_fuse ? kernels::matmul_plus(a, b, term) : std::nullopt) return *fused;
    Tensor y = kernels::matmul(term.left, term.right.t(), sum.bias);
    inner().multiply_into(y, a, b, {.accumulate = true, .is_forward = sum.is_forward});
    return y;
  }

  std::unique_ptr<Matmul> inner_;
  Adapter& adapter_;
};

/// The adapters' part must be added before the activation, so that is a kernel of its own here.
class LoraExperts final : public ExpertMatmuls {
 public:
  using ExpertMatmuls::ExpertMatmuls;

  kernels::SortedRows sorted(const Tensor& x, const Tensor& token_of_row) const override {
    return {kernels::embedding(x, token_of_row, 0)};
  }

  kernels::GatedProduct units(const kernels::SortedRows& x, const kernels::Routing& routing) const override {
    const Tensor both = multiply(gate_up(), x.matrix, routing.ends);
    return {both, kernels::activate(both, routing.units)};
  }

  Tensor output(kernels::GatedProduct& units, const Tensor& ends) const override {
    return multiply(down(), units.hidden, ends);
  }

  Gradients backward(const Tensor& grad_y, const kernels::SortedRows& x, const kernels::GatedProduct& units,
                     const kernels::Routing& routing) const override {
    const Tensor grad_hidden = derive(down(), units.hidden, sorted(grad_y, routing.index).matrix, routing.ends);
    const kernels::HiddenUnitGradients inner = kernels::activate_backward(grad_hidden, units.gate_up, routing.units);
    return {derive(gate_up(), x.matrix, inner.x, routing.ends), inner};
  }

 private:
  static Tensor by_expert(const Weight& weight, const Tensor& ends) {
    return weight.value().view({ends.size(0), -1, weight.memory().size(2)});
  }

  static Tensor multiply(const Weight& weight, const Tensor& x, const Tensor& ends) {
    Tensor y = kernels::expert_matmul(x, by_expert(weight, ends).mT(), ends);
    const Adapter* adapter = weight.adapter();
    if (adapter == nullptr) return y;
    const Tensor u = kernels::grouped_matmul(x, adapter->a(ends.size(0)).mT(), ends);
    return y.add_(kernels::grouped_matmul(u, adapter->scaled_b(ends.size(0)).mT(), ends));
  }

  static Tensor derive(const Weight& weight, const Tensor& x, const Tensor& grad_y, const Tensor& ends) {
    Tensor grad_x = kernels::expert_matmul(grad_y, by_expert(weight, ends), ends);
    Adapter* adapter = weight.adapter();
    if (adapter == nullptr) return grad_x;
    const Tensor grad_u = adapter->backward_of_experts(grad_y, x, ends);
    return grad_x.add_(kernels::grouped_matmul(grad_u, adapter->a(ends.size(0)), ends));
  }
};

}  // namespace

std::unique_ptr<Matmul> matmul_of(Recipe& recipe, Weight& weight) {
  std::unique_ptr<Matmul> inner = recipe.linear(weight);
  if (weight.adapter() == nullptr) return inner;
  return std::make_unique<LoraMatmul>(weight, std::move(inner));
}

std::unique_ptr<ExpertMatmuls> matmuls_of(const Context& context, Weight& gate_up, Weight& down) {
  if (gate_up.adapter() == nullptr && down.adapter() == nullptr) return context.recipe->experts(gate_up, down);
  if (context.recipe->quantizes()) {
    throw InputError("while matmuls are quantized, experts such as ", down.parameters()[0].name,
                     " cannot take adapters. Leave them out with lora.pattern.");
  }
  return std::make_unique<LoraExperts>(gate_up, down);
}

}  // namespace rhea
