#include "rhea/kernels/matrix_step/matrix_step.h"

#include "rhea/kernels/common/op.h"

namespace rhea::kernels {
namespace {

int64_t matrix_size(const Tensor& stack) { return stack.size(1) * stack.size(2); }

void* matrix_address(const Tensor& stack, int64_t i) {
  return address<char>(stack) + i * matrix_size(stack) * stack.element_size();
}

Tensor new_partials(const Tensor& stack) {
  return stack.new_empty({stack.size(0), ceil_div(matrix_size(stack), kChunkSize)}, at::kFloat);
}

/// In double precision, so that the order of the sum, which LibTorch chooses by the stack's shape, does not show.
Tensor norms_from(const Tensor& partials) {
  return partials.sum(1, /*keepdim=*/false, at::kDouble).sqrt().to(at::kFloat);
}

Tensor momentum_twin(at::TensorList grads, const CompactTensor& stored, const Momentum& m,
                     const UpdateControl& control) {
  if (control.skip != 0 || grads.empty()) return at::zeros_like(stored.data, at::kFloat);
  const Tensor grad = at::stack(grads).view_as(stored.data).to(at::kFloat) * control.grad_factor;
  const Tensor momentum = m.keep * stored.float32() + m.add * grad;
  stored.store(momentum, at::full({}, control.step, at::kFloat));
  return m.of_momentum * momentum + m.of_gradient * grad;
}

void apply_twin(std::span<const UpdateTarget> targets, const Tensor& directions, float scale, const UpdateArgs& args) {
  if (args.control->skip != 0) return;
  const Tensor wide = directions.to(at::kFloat);
  for (int64_t i = 0; i < std::ssize(targets); ++i) {
    const WeightStep<> step(args, targets[i]);
    const auto* direction = static_cast<const float*>(matrix_address(wide, i));
    for_each_block(matrix_size(wide), [&](int64_t first, int count) {
      step.apply_on_cpu(first, count, [&](int64_t index, float /*weight*/) { return scale * direction[index]; });
    });
  }
}

Tensor norms(const Tensor& stack) {
  ArgCheck("frobenius_norms")("stack", stack).floating().dims(3).contiguous();
  if (stack.is_cpu()) return norms_from(stack.flatten(1).to(at::kDouble).square());
  const Tensor partials = new_partials(stack);
  std::vector<SquaresSlot> slots(stack.size(0));
  for (int64_t i = 0; i < stack.size(0); ++i) slots[i] = {matrix_address(stack, i), matrix_size(stack)};
  if (stack.is_cuda())
    RHEA_LAUNCH(stack, launch_squares, slots, dtype_of(stack), Factor{.value = 1}, address<float>(partials));
  return norms_from(partials);
}

std::tuple<Tensor, Tensor> accumulate(at::TensorList given, const Tensor& momentum, const OptionalTensor& scales,
                                      double keep, double add, double of_momentum, double of_gradient,
                                      const Tensor& control, at::ScalarType dtype, const OptionalTensor& varying) {
  const Momentum weights{static_cast<float>(keep), static_cast<float>(add), static_cast<float>(of_momentum),
                         static_cast<float>(of_gradient)};
  const ArgCheck check("accumulate_momentum");
  const CompactTensor stored{momentum, scales};
  check("momentum", momentum).dims(3);
  stored.check(check);
  check("control", control)
      .beside(momentum)
      .dtype(at::kFloat)
      .shape({sizeof(UpdateControl) / sizeof(float)})
      .contiguous();
  if (varying) check("varying", *varying).like(control).shape({sizeof(Momentum) / sizeof(float)}).contiguous();
  // A matrix that a pass uses twice has an fp32 gradient, while the others of its stack may stay in bf16.
  const bool bf16_grads =
      std::ranges::none_of(given, [](const Tensor& grad) { return grad.scalar_type() == at::kFloat; });
  Tensors grads = given.vec();
  for (Tensor& grad : grads) {
    if (!bf16_grads && grad.scalar_type() == at::kBFloat16) grad = grad.to(at::kFloat);
  }
  check.that(std::ssize(grads) == momentum.size(0), grads.size(), " gradients do not match ", momentum.size(0),
             " matrices");
  for (const Tensor& grad : grads) {
    check("a gradient", grad)
        .beside(momentum)
        .shape(momentum.sizes().slice(1))
        .contiguous()
        .dtype(bf16_grads ? at::kBFloat16 : at::kFloat);
  }
  if (momentum.is_cpu()) {
    const Tensor x =
        momentum_twin(grads, stored, varying ? *address<Momentum>(varying) : weights, *address<UpdateControl>(control))
            .to(dtype);
    return {x, norms(x)};
  }

  const Tensor x = at::empty_like(momentum, dtype);
  const Tensor partials = new_partials(x);
  std::vector<MomentumSlot> slots;
  slots.reserve(grads.size());
  for (int64_t i = 0; i < x.size(0); ++i) {
    slots.push_back({address(grads[i]), stored.stored(i * matrix_size(x)), matrix_address(x, i), matrix_size(x)});
  }
  if (x.is_cuda())
    RHEA_LAUNCH(x, launch_momentum, slots, weights, address<Momentum>(varying), address<UpdateControl>(control),
                bf16_grads, dtype_of(x), address<float>(partials));
  return {x, norms_from(partials)};
}

void decay(const Tensor& momentum, const OptionalTensor& scales, const Tensor& marks, const Tensor& factor,
           const Tensor& control) {
  const ArgCheck check("decay_marked_");
  const CompactTensor stored{momentum, scales};
  stored.check(check);
  check("marks", marks).floating().beside(momentum).dims(3).shape(momentum.sizes()).contiguous();
  check("factor", factor).beside(marks).scalar(at::kFloat);
  check("control", control).like(factor).shape({sizeof(UpdateControl) / sizeof(float)}).contiguous();
  if (const auto* step = address<UpdateControl>(control); marks.is_cpu() && step->skip == 0)
    stored.store(stored.float32() * at::where((marks != 0) | marks.signbit(), factor, 1),
                 at::full({}, step->step, at::kFloat));
  if (!marks.is_cuda()) return;
  std::vector<MarkedSlot> slots(marks.size(0));
  for (int64_t i = 0; i < marks.size(0); ++i)
    slots[i] = {stored.stored(i * matrix_size(marks)), matrix_address(marks, i), matrix_size(marks)};
  RHEA_LAUNCH(marks, launch_decay_marked, slots, dtype_of(marks), address<float>(factor),
              address<UpdateControl>(control));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(rhea, library) {
  define<norms>(library, "frobenius_norms(Tensor stack) -> Tensor");
  define<decay>(
      library,
      "decay_marked_(Tensor(a!) momentum, Tensor(b!)? scales, Tensor marks, Tensor factor, Tensor control) -> ()");
  define<accumulate>(
      library,
      "accumulate_momentum(Tensor[] grads, Tensor(a!) momentum, Tensor(b!)? scales, float keep, float add, float "
      "of_momentum, float of_gradient, Tensor control, ScalarType dtype, Tensor? varying) -> (Tensor, Tensor)");
}

MomentumResult accumulate_momentum(const Tensors& grads, const CompactTensor& momentum, const Momentum& weights,
                                   const Tensor& control, at::ScalarType dtype, const OptionalTensor& varying) {
  const auto [x, sizes] =
      call<accumulate>("rhea::accumulate_momentum", grads, momentum.data, momentum.extra, weights.keep, weights.add,
                       weights.of_momentum, weights.of_gradient, control, dtype, varying);
  return {x, sizes};
}

void decay_marked_(const CompactTensor& momentum, const Tensor& marks, const Tensor& factor, const Tensor& control) {
  call<decay>("rhea::decay_marked_", momentum.data, momentum.extra, marks, factor, control);
}

Tensor frobenius_norms(const Tensor& stack) { return call<norms>("rhea::frobenius_norms", stack); }

void apply_directions(std::span<const UpdateTarget> targets, const Tensor& directions, float scale,
                      const UpdateArgs& args) {
  const ArgCheck check("apply_directions");
  check("directions", directions).floating().dims(3).contiguous();
  check.that(std::ssize(targets) == directions.size(0), targets.size(), " targets do not match ", directions.size(0),
             " directions");
  if (directions.is_cpu()) apply_twin(targets, directions, scale, args);
  if (!directions.is_cuda()) return;
  std::vector<DirectionSlot> slots(targets.size());
  for (int64_t i = 0; i < std::ssize(slots); ++i)
    slots[i] = {targets[i], matrix_address(directions, i), matrix_size(directions)};
  RHEA_LAUNCH(directions, launch_apply_directions, slots, dtype_of(directions), scale, args);
}

}  // namespace rhea::kernels
