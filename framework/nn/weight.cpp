#include "rhea/framework/nn/weight.h"

#include <ATen/ATen.h>

#include "rhea/framework/base/error.h"
#include "rhea/framework/runtime/autograd.h"
#include "rhea/framework/runtime/torch_settings.h"
#include "rhea/kernels/float8/float8.h"
#include "rhea/kernels/random/counter.h"
#include "rhea/kernels/random/random.h"

namespace rhea {
namespace {

Layout layout_of(const ParameterSpec& spec, const Context& context) {
  const ParallelDims& dims = context.dims;
  const Placement placement = context.placement_of(spec.name);
  if (spec.role == Role::kExpert || spec.by_expert) return {spec.shape, {{0, dims.ep}, {0, dims.efsdp}}, placement};
  std::vector<Cut> cuts;
  if (spec.tp_axis) cuts.push_back({*spec.tp_axis, dims.tp});
  cuts.push_back({0, dims.dp_shard});
  return {spec.shape, cuts, placement};
}

Shape with_rows(Shape shape, int64_t rows) {
  shape[0] = rows;
  return shape;
}

}  // namespace

void Parameter::initialise(uint64_t seed) const {
  const auto draw = [&](const Tensor& part, const Shape& offsets) {
    kernels::fill_normal(part, offsets, layout().global_shape(), random_key(seed, name), init.mean, init.deviation,
                         init.cutoff, init.is_uniform);
    return part;
  };
  const Tensor& shard = master.local();
  if (!first_values) {
    draw(shard, layout().box().offsets);
  } else if (!shard.is_meta()) {  // The function sees the whole tensor, so that it gives the same on any mesh.
    const Shape& shape = layout().global_shape();
    const SeededGenerator on_host(at::kCPU, random_key(seed, name));
    const SeededGenerator on_device(shard.device(), random_key(seed, name));
    Tensor whole;
    try {
      whole = first_values(draw(shard.new_empty(shape), Shape(shape.size())));
    } catch (c10::Error& error) {
      error.add_context("in the first values of " + name);
      throw;
    }
    if (whole.sizes() != shape)
      throw Error("the first values of ", name, " are ", whole.sizes(), ", but it is ", at::IntArrayRef(shape));
    if (!whole.isfinite().all().item<bool>()) throw Error("the first values of ", name, " are not finite");
    shard.copy_(layout().box().of(whole));
  }
  refresh();
}

void Parameter::refresh() const {
  if (has_compute_copy()) compute.local().copy_(master.local());
  if (quantized) kernels::requantize({*quantized}, {compute.local()});
}

Weight::Weight(const Context& context, const std::vector<ParameterSpec>& specs) {
  if (specs.empty()) throw Error("a weight needs at least one parameter");
  const ParallelDims& dims = context.dims;
  shards_.mesh = layout_of(specs[0], context).cuts().back().mesh;
  shards_.gradient_mesh = shards_.mesh.name() == dims.efsdp.name() ? dims.efsdp_gradients : dims.dp_shard_gradients;
  std::vector<Layout> layouts;
  Shape shard_rows;
  Shape shape = with_rows(layout_of(specs[0], context).outer().box().sizes, 0);
  for (const ParameterSpec& spec : specs) {
    const Layout& layout = layouts.emplace_back(layout_of(spec, context));
    const Shape sizes = layout.outer().box().sizes;
    if (with_rows(sizes, shape[0]) != shape || spec.in_float32 != specs[0].in_float32)
      throw Error(spec.name, " cannot be stacked on ", specs[0].name, ": they differ in in_float32, or beyond axis 0");
    shape[0] += sizes[0];
    shard_rows.push_back(layout.padded_shape()[0]);
  }

  const Shape shard_shape = with_rows(shape, c10::sum_integers(shard_rows));
  const Tensor master = at::zeros(shard_shape, context.options().dtype(at::kFloat));
  const bool is_float32 = context.dtype == at::kFloat || specs[0].in_float32;
  const bool is_matrix = specs[0].role == Role::kMatrix || specs[0].role == Role::kExpert;
  shards_.value = is_float32 ? master : at::zeros(shard_shape, context.options());
  shards_.grad =
      master.new_zeros(shard_shape, is_matrix && !is_float32 ? context.layers.matrix_gradient_dtype : at::kFloat);
  for (int64_t i = 0, row = 0; i < std::ssize(specs); row += shard_rows[i++]) {
    const auto part = [&](const Tensor& all) { return ShardedTensor(all.narrow(0, row, shard_rows[i]), layouts[i]); };
    Parameter& parameter = parameters_.emplace_back(
        Parameter{specs[i].name, specs[i].role, part(master), part(shards_.grad), part(shards_.value)});
    parameter.interleaved = specs[i].interleaved;
    parameter.init = specs[i].init;
    parameter.first_values = specs[i].first_values;
    if (context.first_weights != FirstWeights::kLoaded || !parameter.init.is_random())
      parameter.initialise(context.seed);
  }

  value_ = shards_.value;
  if (shards_.mesh.size() == 1) return;
  shards_.whole = value_.new_empty(with_rows(shape, shard_shape[0] * shards_.mesh.size()));
  value_ = shards_.whole.narrow(0, 0, shape[0]).variable_data();  // Autograd must not take a new gather for a change.
  free_storage(shards_.whole);
}

void Weight::require_here() const {
  if (const Placement& placement = parameters_[0].layout().placement(); !placement.is_here()) {
    throw InputError(parameters_[0].name, " is used in ", Activity::current(), " on pipeline rank ",
                     placement.pp.rank(), ", but lives on rank ", placement.ranks[0],
                     ". For every stage to get a copy, give it to the model, and leave its module out of parts().");
  }
}

OptionalTensor Weight::read(bool takes_quantized) const {
  require_here();
  if (stays_sharded_) throw Error(parameters_[0].name, " stays sharded, so only its own layer can read it");
  if (gatherer_ != nullptr) return gatherer_->read(takes_quantized);
  if (shards_.mesh.size() > 1) throw Error(parameters_[0].name, " is used while it is not gathered");
  return takes_quantized ? if_defined(shards_.quantized) : std::nullopt;
}

const Tensor& Weight::value() const {
  read(/*takes_quantized=*/false);
  return value_;
}

Tensor Weight::quantized_or_value() const { return read(/*takes_quantized=*/true).value_or(value_); }

const Tensor& Weight::shard() const {
  require_here();
  return shards_.value;
}

Tensor Weight::tensor() {
  expect_gradient();
  // detach() makes the result that of an op, so that rhea can tell which block made it.
  return differentiable(
      {}, [&] { return Forward{{value().variable_data().detach()}}; },
      [this](const Tensors& grads, const Tensors& /*saved*/) {
        if (grads[0].defined()) add_gradient(grads[0]);
        return Tensors{};
      })[0];
}

std::vector<ShardedTensor> Weight::by_parameter(const Tensor& shards) const {
  std::vector<ShardedTensor> parts;
  for (int64_t row = 0; const Parameter& parameter : parameters_) {
    const int64_t rows = parameter.master.padded().size(0);
    parts.emplace_back(shards.narrow(0, std::exchange(row, row + rows), rows), parameter.layout());
  }
  return parts;
}

void Weight::keep_quantized(at::ScalarType dtype, const Tensor& range) {
  shards_.quantized = at::zeros_like(shards_.value, dtype);
  for (size_t i = 0; const ShardedTensor& part : by_parameter(shards_.quantized))
    parameters_[i++].quantized = {part.local(), range};
}

// Only a step's own forward pass counts. A program that runs the model between steps must not move a buffer that the
// graph writes to.
void Weight::expect_gradient() {
  const PassState& pass = PassState::current();
  if (pass.block_runner == nullptr || !pass.is_training || pass.block_run == PassState::BlockRun::kRecomputation)
    return;
  if (std::exchange(expects_gradient_, true)) widen_gradient();
}

void Weight::widen_gradient() {
  if (shards_.grad.scalar_type() == at::kFloat) return;
  shards_.grad = shards_.grad.to(at::kFloat);
  for (size_t i = 0; const ShardedTensor& part : by_parameter(shards_.grad)) parameters_[i++].grad = part;
}

void Weight::require_open_gradient() const {
  if (is_closed_) {
    throw Error(parameters_[0].name, " gets a gradient after its block's have been sent to the other replicas. Use a ",
                "block's weights only inside that block, and give weights that several blocks share to the model.");
  }
}

Weight::GradientTarget Weight::claim_shard_gradient() {
  require_open_gradient();
  const bool accumulate = has_gradient();
  if (accumulate) widen_gradient();  // For a layer that has not called expect_gradient().
  set_has_gradient(true);
  return {shards_.grad, accumulate};
}

Weight::GradientTarget Weight::claim_gradient() {
  if (gatherer_ == nullptr) return claim_shard_gradient();
  require_open_gradient();
  return gatherer_->claim_gradient();
}

void Weight::add_gradient(const Tensor& gradient) {
  const auto [buffer, accumulate] = claim_gradient();
  if (accumulate) {
    buffer.add_(gradient.view(value_.sizes()));
  } else {
    buffer.copy_(gradient.view(value_.sizes()));
  }
}

void Weight::defer_gradient(Tensors operands, std::function<void(const Tensors&, const GradientTarget&)> write) {
  DeferredGradients* deferred = PassState::current().deferred;
  if (deferred == nullptr) return write(operands, claim_gradient());
  deferred->add(parameters_[0].name, std::move(operands),
                [this, write = std::move(write)](const Tensors& kept) { write(kept, claim_gradient()); });
}

void Weight::forget_gradient() {
  expects_gradient_ = is_closed_ = false;
  set_has_gradient(false);
  if (gatherer_ != nullptr) gatherer_->forget_gradient();
}

void Weight::set_has_gradient(bool has_gradient) {
  for (Parameter& parameter : parameters_) parameter.has_grad = has_gradient;
}

}  // namespace rhea
