// A weight's matmul and its two derivatives, in whatever precision the run has chosen:
//
//   y = x W^T      dx = dy W      dW = dy^T x
//   x: [tokens, inputs]    W: [outputs, inputs]    y: [tokens, outputs]
//
// Layers are written once against Matmul, and never ask which precision that is. The class itself multiplies in the
// compute dtype. A Recipe may hand out a subclass that quantizes the operands first, and LoRA puts one around that.
#pragma once

#include "rhea/framework/nn/weight.h"
#include "rhea/kernels/activation/nonlinearity.h"

namespace rhea {

/// Lets the kernel that makes an operand write it quantized, which saves a pass over memory. This class quantizes
/// nothing.
class Quantizer {
 public:
  static const Quantizer& none();
  virtual ~Quantizer() = default;

  /// Returns kernel(range()). A new run has no scale yet, so its first call runs the kernel once more, to measure.
  template <class Kernel>
  auto operator()(const Kernel& kernel) const {
    if (needs_measure()) {
      kernel(range());
      adopt_measure();
    }
    return kernel(range());
  }

  /// What a kernel needs to quantize its result. Without one, it writes the compute dtype.
  virtual OptionalTensor range() const { return std::nullopt; }

  /// For a kernel that works on runs of `width` elements: none(), if it cannot quantize such runs.
  virtual const Quantizer& for_width(int64_t /*width*/) const { return *this; }

 private:
  virtual bool needs_measure() const { return false; }
  virtual void adopt_measure() const {}
};

/// x in a matmul's form. dW needs its transpose, which the backward pass makes from a tensor that it has saved.
struct MatmulInput {
  Operand plain;
  Tensor saved;
  std::function<Operand(const Tensor& saved)> transposed;
};

/// The input of a Linear: any tensor, or one that the kernel before has already quantized.
class Activation {
 public:
  Activation(Tensor tensor) : carrier_(std::move(tensor)) {}

  /// If only the quantized form was written, `remake` gives the values, for a matmul that cannot read that form.
  Activation(Tensor carrier, MatmulInput quantized, std::function<Tensor()> remake = {})
      : carrier_(std::move(carrier)), quantized_(std::move(quantized)), remake_(std::move(remake)) {}

  /// It has the shape and takes the gradient. Unless there is a quantized form, it has the values too.
  const Tensor& carrier() const { return carrier_; }
  Tensor values() const { return remake_ ? remake_() : carrier_; }
  const std::optional<MatmulInput>& quantized() const { return quantized_; }

 private:
  Tensor carrier_;
  std::optional<MatmulInput> quantized_;
  std::function<Tensor()> remake_;
};

/// All of it runs outside autograd.
class Matmul {
 public:
  explicit Matmul(Weight& weight) : weight_(weight) {}
  virtual ~Matmul() = default;

  /// The one to use in the pass that is running. A quantized matmul leaves validation to the compute dtype.
  virtual const Matmul& for_pass() const { return *this; }

  // The three matmuls.

  virtual Tensor forward(const Operand& x, const OptionalTensor& bias) const;

  /// Adds dW, and returns dx.
  virtual Tensor backward(const Operands& grad, Operand transposed_x) const;

  // Their operands.

  /// Whether the backward pass reads x. If not, the result of input() keeps nothing for it.
  virtual bool needs_input() const { return !weight_.is_frozen(); }

  MatmulInput input(const Activation& x) const;
  virtual Operands gradient(const Tensor& grad) const;  ///< gradient_quantizer() may have quantized it already.
  virtual Operand weight(bool transposed) const;
  virtual Operand transpose(const Operand& x) const;

  virtual const Quantizer& input_quantizer() const { return Quantizer::none(); }
  virtual const Quantizer& gradient_quantizer() const { return Quantizer::none(); }

  /// Calls the kernel that makes x. That returns x and, if it was given a range, the quantized x.
  using InputKernel = std::function<std::pair<Tensor, Tensor>(const OptionalTensor& range)>;
  virtual Activation input_from(const InputKernel& kernel) const { return kernel(std::nullopt).first; }

  struct Sum {
    OptionalTensor bias;
    bool accumulate = false;
    bool is_forward = false;  ///< Its sums are short, so they may be taken with fewer bits.
  };

  /// Writes a b^T into `out`, or adds it there.
  virtual void multiply_into(const Tensor& out, const Operand& a, const Operand& b, const Sum& sum) const;

  /// Room for y in the layout on which multiply_into() is fastest, whatever the number of outputs.
  virtual Tensor aligned_output(int64_t tokens) const;

  // A gated MLP's hidden units, f(gate) * up, as the epilogue of the matmul before them in each direction.

  /// `other` is the MLP's other matmul. Both must agree.
  virtual bool fuses(Nonlinearity /*f*/, const Matmul& /*other*/) const { return true; }

  struct Units {
    Tensor gate_up;  ///< y.
    Operand hidden;  ///< As the input of `next`.
    Tensor to_keep;  ///< With this, gated_backward() need not make the hidden units again. It may be undefined.
  };
  virtual Units gated(const Operand& x, Nonlinearity f, const Matmul& next) const;

  /// For the second matmul: adds its dW, and takes its dx on through the hidden units, to the gradient of `first`.
  /// `kept` is what the forward pass has left of those units.
  virtual Operands gated_backward(const Operands& grad, Nonlinearity f, const Matmul& first, const Tensor& gate_up,
                                  const Operand& kept) const;

 protected:
  Weight& stored() const { return weight_; }
  virtual MatmulInput prepare(const Activation& x) const;

  /// It may run later in the step, so neither operand may be changed afterwards.
  void add_weight_gradient(const Operands& grad, const Operand& transposed_x) const;

  /// See Weight::defer_gradient().
  virtual bool add_stochastically(const Tensor& sum, const Operand& a, const Operand& b, int64_t seed) const;

 private:
  Tensor multiply(const Operand& a, const Operand& b, const Sum& sum) const;

  Weight& weight_;
};

class ExpertMatmuls;

/// Decides the precision of a model's matmuls, and keeps whatever state that needs. This class uses the compute dtype.
class Recipe {
 public:
  virtual ~Recipe() = default;

  // While the model is built. Checkpoints keep scales under the names of parameters, and under `name`.

  virtual std::unique_ptr<Matmul> linear(Weight& weight) { return std::make_unique<Matmul>(weight); }
  virtual std::unique_ptr<Matmul> head(const std::string& /*name*/, Weight& weight) { return Recipe::linear(weight); }
  virtual std::unique_ptr<ExpertMatmuls> experts(Weight& gate_up, Weight& down);

  /// For a layer whose result goes to Linears that it does not know, such as a norm.
  virtual const Quantizer& quantizer(const std::string& /*name*/) { return Quantizer::none(); }

  /// What a matmul's number of tokens must be a multiple of.
  virtual int64_t token_multiple() const { return 1; }

  /// If so, MatmulInput::transposed reads the saved tensor, and does not only make a view of it.
  virtual bool quantizes() const { return false; }

  // Once the model is built, and around each step.

  virtual void allocate(at::Device /*device*/) {}
  virtual void start_step(const Mesh& /*world*/) {}

  /// Sets `skip` if this rank has seen an overflow that does not show in the gradients.
  virtual void flag_overflow(const Tensor& /*skip*/) const {}
  virtual void end_step(const Mesh& /*world*/, const Tensor& /*skip*/) const {}

  /// What checkpoints keep; and the same memory under the names that it has in those of release 0.2.0.
  virtual std::map<std::string, Tensor> state() const { return {}; }
  virtual std::map<std::string, Tensor> state_by_position() const { return {}; }
};

}  // namespace rhea
