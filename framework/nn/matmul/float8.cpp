#include "rhea/framework/nn/matmul/float8.h"

#include <ATen/ATen.h>

#include "rhea/framework/base/error.h"

namespace rhea {
namespace {

using kernels::kFloat8Multiple;
using kernels::Layouts;
using Part = Float8Scales::Part;

Operands quantize(const Tensor& x, const Quantizer& scale, Layouts layouts) {
  return scale([&](const OptionalTensor& range) { return kernels::quantize(x, range.value(), layouts); });
}

class Float8Head final : public Float8Matmul {
 public:
  using Float8Matmul::Float8Matmul;

  MatmulInput prepare(const Activation& x) const override {
    if (const int64_t tokens = x.carrier().size(0); tokens % kFloat8Multiple != 0) {
      throw InputError("training.float8_head needs a multiple of ", kFloat8Multiple,
                       " tokens in each chunk, but one has ", tokens, ". See training.loss_chunk_tokens.");
    }
    return Float8Matmul::prepare(x);
  }

  // Probabilities span more powers of two than E4M3 has.
  Operands gradient(const Tensor& grad) const override {
    return gradient_quantizer()(
        [&](const OptionalTensor& range) { return kernels::quantize_to_e5m2(grad, range.value()); });
  }
};

class Float8Recipe final : public Recipe {
 public:
  explicit Float8Recipe(bool with_head) : with_head_(with_head) {}

  // A matrix that is narrower than one FP8 tile, such as a gate's, has nothing to gain.
  std::unique_ptr<Matmul> linear(Weight& weight) override {
    const auto is_wide = [](const Parameter& parameter) {
      return std::ranges::min(parameter.layout().global_shape()) >= kFloat8Multiple;
    };
    if (std::ranges::none_of(weight.parameters(), is_wide)) return Recipe::linear(weight);
    return std::make_unique<Float8Matmul>(scales_, weight.parameters()[0].name, weight, Part::kLinears);
  }
  std::unique_ptr<Matmul> head(const std::string& name, Weight& weight) override {
    return with_head_ ? std::make_unique<Float8Head>(scales_, name, weight, Part::kHead) : Recipe::head(name, weight);
  }
  std::unique_ptr<ExpertMatmuls> experts(Weight& gate_up, Weight& down) override {
    return float8_experts(scales_, gate_up, down);
  }
  const Quantizer& quantizer(const std::string& name) override { return scales_.add(name + "/output", Part::kLinears); }

  int64_t token_multiple() const override { return kFloat8Multiple; }
  bool quantizes() const override { return true; }

  void allocate(at::Device device) override { scales_.allocate(device); }
  void start_step(const Mesh& world) override { scales_.start_step(world); }
  void flag_overflow(const Tensor& skip) const override { skip.masked_fill_(scales_.overflowed(), 1); }
  void end_step(const Mesh& world, const Tensor& skip) const override { scales_.end_step(world, skip); }
  std::map<std::string, Tensor> state() const override { return scales_.state(); }
  std::map<std::string, Tensor> state_by_position() const override { return scales_.state_by_position(); }

 private:
  bool with_head_;
  Float8Scales scales_;
};

}  // namespace

std::shared_ptr<Recipe> float8_recipe(bool with_head) { return std::make_shared<Float8Recipe>(with_head); }

// The optimizer keeps no quantized copy of a padded matrix, which is quantized for each use instead.
Float8Matmul::Float8Matmul(Float8Scales& scales, const std::string& name, Weight& weight, Part part)
    : Matmul(weight),
      unquantized_(weight),
      input_(scales.add(name + "/input", part)),
      matrix_(scales.add(weight.parameters()[0].name, part, weight.padding().is_on() ? nullptr : &weight)),
      gradient_(scales.add(name + "/gradient", part)) {
  for (const Parameter& parameter : weight.parameters()) {
    Shape sides = parameter.layout().global_shape();
    for (const Layout outer = parameter.layout().outer(); const Cut& cut : outer.cuts())
      sides[cut.axis] = sides[cut.axis] % cut.mesh.size() == 0 ? sides[cut.axis] / cut.mesh.size() : 1;
    if (weight.padding().is_on()) sides = weight.padding().padded(weight.memory().sizes());
    if (sides.end()[-2] % kFloat8Multiple == 0 && sides.back() % kFloat8Multiple == 0) continue;
    throw InputError(part == Part::kHead ? "training.float8_head" : "training.float8",
                     " needs each TP rank's part of a matrix to have sides that are multiples of ", kFloat8Multiple,
                     ", but ", parameter.name, " is ", at::IntArrayRef(parameter.layout().global_shape()));
  }
}

MatmulInput Float8Matmul::input_of(const Tensor& x, const Tensor& quantized) const {
  return {{quantized, input_.row()}, x, [this](const Tensor& saved) {
            return quantize(saved, input_, Layouts::kTransposed).transposed;
          }};
}

MatmulInput Float8Matmul::prepare(const Activation& x) const {
  if (const std::optional<MatmulInput>& quantized = x.quantized()) return *quantized;
  const Tensor values = x.values().detach().contiguous();
  return input_of(values, quantize(values, input_, Layouts::kPlain).plain.values);
}

Activation Float8Matmul::input_from(const InputKernel& kernel) const {
  const auto [x, quantized] = input_(kernel);
  return {x, input_of(x.detach(), quantized.view(x.sizes()))};
}

Operands Float8Matmul::gradient(const Tensor& grad) const {
  const bool is_frozen = stored().is_frozen();  // Only dW needs the transpose.
  if (grad.scalar_type() != at::kFloat8_e4m3fn)
    return quantize(grad, gradient_, is_frozen ? Layouts::kPlain : Layouts::kBoth);
  const Operand plain{grad, gradient_.row()};
  return {plain, is_frozen ? Operand() : transpose(plain)};
}

Operand Float8Matmul::weight(bool transposed) const {
  const Operand whole{stored().padding().add(stored().quantized_or_value()).flatten(0, -2), matrix_.row()};
  if (whole.values.scalar_type() == at::kFloat8_e4m3fn) return transposed ? transpose(whole) : whole;
  return transposed ? quantize(whole.values, matrix_, Layouts::kTransposed).transposed
                    : quantize(whole.values, matrix_, Layouts::kPlain).plain;
}

Operand Float8Matmul::transpose(const Operand& x) const { return kernels::transposed_float8(x); }

void Float8Matmul::multiply_into(const Tensor& out, const Operand& a, const Operand& b, const Sum& sum) const {
  kernels::float8_matmul_into(out, a, b, {.bias = sum.bias, .accumulate = sum.accumulate, .fast = sum.is_forward});
}

bool Float8Matmul::add_stochastically(const Tensor& sum, const Operand& a, const Operand& b, int64_t seed) const {
  return kernels::add_float8_matmul_stochastically(sum, a, b, seed);
}

Tensor Float8Matmul::aligned_output(int64_t tokens) const {
  return stored().memory().new_empty({tokens, stored().memory().size(0)});
}

bool Float8Matmul::fuses(Nonlinearity f, const Matmul& other) const {
  return f == Nonlinearity::kSilu && dynamic_cast<const Float8Matmul*>(&other) != nullptr;
}

// The backward pass needs the hidden units transposed, so it always makes them again.
Matmul::Units Float8Matmul::gated(const Operand& x, Nonlinearity /*f*/, const Matmul& next) const {
  const Operand matrix = weight(/*transposed=*/false);
  const auto [gate_up, hidden] = next.input_quantizer()([&](const OptionalTensor& range) {
    return kernels::float8_units(x, matrix, range.value(), stored().memory().scalar_type());
  });
  return {gate_up, hidden};
}

Operands Float8Matmul::gated_backward(const Operands& grad, Nonlinearity /*f*/, const Matmul& first,
                                      const Tensor& gate_up, const Operand& /*kept*/) const {
  const auto [grad_gate_up, transposed_hidden] = first.gradient_quantizer()([&](const OptionalTensor& range) {
    return kernels::float8_units_backward(grad.plain, weight(/*transposed=*/true), gate_up, range.value(), input_.row())
        .codes;
  });
  add_weight_gradient(grad, transposed_hidden);
  return grad_gate_up;
}

}  // namespace rhea
