#include "rhea/framework/nn/weight.h"

#include <ATen/ATen.h>

#include "rhea/framework/base/activity.h"
#include "rhea/framework/base/error.h"
#include "rhea/framework/nn/autograd.h"
#include "rhea/framework/runtime/set_for_now.h"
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
  kernels::fill_normal(master.local(), layout().box().offsets, layout().global_shape(), random_key(seed, name),
                       init.mean, init.deviation, init.cutoff, init.is_uniform);
  refresh();
}

Weight::Weight(const Context& context, const std::vector<ParameterSpec>& specs) : context_(context) {
  if (specs.empty()) throw Error("a weight needs at least one parameter");
  shard_mesh_ = layout_of(specs[0], context).cuts().back().mesh;
  const ParallelDims& dims = context.dims;
  gradient_mesh_ = shard_mesh_.name() == dims.efsdp.name() ? dims.efsdp_gradients : dims.dp_shard_gradients;
  std::vector<Layout> layouts;
  Shape shard_rows;
  shape_ = with_rows(layout_of(specs[0], context).outer().box().sizes, 0);
  for (const ParameterSpec& spec : specs) {
    const Layout& layout = layouts.emplace_back(layout_of(spec, context));
    const Shape sizes = layout.outer().box().sizes;
    if (with_rows(sizes, shape_[0]) != shape_) throw Error(spec.name, " cannot be stacked on ", specs[0].name);
    shape_[0] += sizes[0];
    shard_rows.push_back(layout.padded_shape()[0]);
  }

  const Shape shard_shape = with_rows(shape_, c10::sum_integers(shard_rows));
  const Tensor master = at::zeros(shard_shape, context.options().dtype(at::kFloat));
  shard_value_ = context.dtype == at::kFloat ? master : at::zeros(shard_shape, context.options());
  const bool is_matrix = specs[0].role == Role::kMatrix || specs[0].role == Role::kExpert;
  shard_grad_ = master.new_zeros(shard_shape, is_matrix ? context.matrix_gradient_dtype : at::kFloat);
  for (int64_t i = 0, row = 0; i < std::ssize(specs); row += shard_rows[i++]) {
    const auto part = [&](const Tensor& all) { return ShardedTensor(all.narrow(0, row, shard_rows[i]), layouts[i]); };
    parameters_.push_back({specs[i].name, specs[i].role, part(master), part(shard_grad_), part(shard_value_)});
    parameters_.back().interleaved = specs[i].interleaved;
    parameters_.back().init = specs[i].init;
    if (context.draws_weights || !specs[i].init.is_random()) parameters_.back().initialise(context.seed);
  }

  gathered_ = !is_sharded();
  value_ = shard_value_;
  if (is_sharded()) {
    whole_ = shard_value_.new_empty(with_rows(shape_, shard_shape[0] * shard_mesh_.size()));
    value_ = whole_.narrow(0, 0, shape_[0]).variable_data();  // Autograd must not take a new gather for a change.
    free_storage(whole_);
  }
}

const Tensor& Weight::value() const {
  ++reads_;
  return gathered();
}

void Weight::require_here() const {
  if (const Placement& placement = parameters_[0].layout().placement(); !placement.is_here()) {
    throw InputError(parameters_[0].name, " is used in ", Activity::current(), " on pipeline rank ",
                     placement.pp.rank(), ", but lives on rank ", placement.ranks[0],
                     ". For every stage to get a copy, give it to the model, ", "and leave its module out of parts().");
  }
}

const Tensor& Weight::shard() const {
  require_here();
  return shard_value_;
}

std::vector<ShardedTensor> Weight::by_parameter(const Tensor& shards) const {
  std::vector<ShardedTensor> parts;
  for (int64_t row = 0; const Parameter& parameter : parameters_) {
    const int64_t rows = parameter.master.padded().size(0);
    parts.emplace_back(shards.narrow(0, std::exchange(row, row + rows), rows), parameter.layout());
  }
  return parts;
}

void Weight::keep_codes(const Tensor& range) {
  shard_codes_ = at::zeros_like(shard_value_, at::kFloat8_e4m3fn);
  for (size_t i = 0; const ShardedTensor& part : by_parameter(shard_codes_))
    parameters_[i++].codes = {part.local(), range};
}

Tensor Weight::value_or_codes(bool counts) const {
  is_read_narrow_ = true;
  if (gathered_ && gathers_codes()) return codes_.narrow(0, 0, shape_[0]);
  const auto unchanged = set_for_now(is_read_wide_, is_read_wide_);
  const Tensor& wide = counts ? value() : gathered();
  return !is_sharded() && shard_codes_.defined() ? shard_codes_ : wide;
}

void Weight::gather_in_float8() {
  if (!is_sharded() || !shard_codes_.defined() || !is_read_narrow_ || is_read_wide_) return;
  codes_ = at::empty_like(whole_, at::kFloat8_e4m3fn);
  free_storage(codes_);
}

const Tensor& Weight::gathered() const {
  require_here();
  is_read_wide_ = true;
  if (stays_sharded_) throw Error(parameters_[0].name, " stays sharded, so only its own layer can read it");
  if (gathered_ && gathers_codes()) {
    throw InputError(parameters_[0].name,
                     " is gathered as FP8, because the first step read it only in FP8 products. To ",
                     "read it in later steps, set parallelism.fsdp_float8_all_gather=false.");
  }
  if (!gathered_) {
    throw Error(parameters_[0].name, " is used while it is not gathered. Use a block's weights only inside that ",
                "block, and give weights that several blocks share to the model.");
  }
  return value_;
}

Tensor Weight::tensor() {
  // detach() makes the result that of an op, so that rhea can tell which block made it.
  return differentiable(
      {}, [&] { return Forward{{value().variable_data().detach()}}; },
      [this](const Tensors& grads, const Tensors& /*saved*/) {
        if (grads[0].defined()) add_gradient(grads[0]);
        return Tensors{};
      })[0];
}

void Weight::require_open_gradient() const {
  if (is_being_summed_) {
    throw Error(parameters_[0].name, " gets a gradient after its block's have been sent to the other replicas. Use a ",
                "block's weights only inside that block, and give weights that several blocks share to the model.");
  }
}

Weight::GradientTarget Weight::claim_shard_gradient() {
  require_open_gradient();
  const bool accumulate = has_grad();
  set_has_grad(true);
  return {shard_grad_, accumulate};
}

// A matrix's gradient that will travel in bf16 is written in bf16, as long as nothing is added to it.
Weight::GradientTarget Weight::claim_gradient() {
  if (!is_sharded()) return claim_shard_gradient();
  require_open_gradient();
  const bool accumulate = whole_grad_.defined();
  const Role role = parameters_[0].role;
  const bool is_narrow = context_.reduce_dtype == context_.dtype && (role == Role::kMatrix || role == Role::kExpert) &&
                         context_.dims.tp.size() == 1 && context_.dims.pp.size() == 1 && !context_.keeps_gradients;
  whole_grad_ = accumulate ? whole_grad_.to(at::kFloat)
                           : shard_grad_.new_empty(whole_.sizes(), is_narrow ? context_.dtype : at::kFloat);
  return {whole_grad_.narrow(0, 0, shape_[0]), accumulate};
}

void Weight::add_gradient(const Tensor& gradient) {
  const auto [buffer, accumulate] = claim_gradient();
  if (accumulate) {
    buffer.add_(gradient.view(shape_));
  } else {
    buffer.copy_(gradient.view(shape_));
  }
}

void Weight::defer_gradient(Tensors operands, std::function<void(const Tensors&, const GradientTarget&)> product) {
  if (context_.deferred == nullptr) return product(operands, claim_gradient());
  context_.deferred->add(
      parameters_[0].name, std::move(operands),
      [this, product = std::move(product)](const Tensors& kept) { product(kept, claim_gradient()); });
}

void Weight::widen_gradient_if_reused() {
  if (reads_ < 2 || shard_grad_.scalar_type() == at::kFloat) return;
  shard_grad_ = shard_grad_.to(at::kFloat);
  for (size_t i = 0; const ShardedTensor& part : by_parameter(shard_grad_)) parameters_[i++].grad = part;
}

void Weight::forget_gradient() {
  reads_ = 0;
  is_read_narrow_ = is_read_wide_ = false;
  is_being_summed_ = false;
  set_has_grad(false);
  whole_grad_.reset();
}

void Weight::set_has_grad(bool has_grad) {
  for (Parameter& parameter : parameters_) parameter.has_grad = has_grad;
}

}  // namespace rhea
