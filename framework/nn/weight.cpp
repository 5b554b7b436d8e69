#include "rhea/framework/nn/weight.h"

#include <ATen/ATen.h>

#include "rhea/framework/base/error.h"
#include "rhea/framework/nn/matmul/lora.h"
#include "rhea/framework/runtime/autograd.h"
#include "rhea/framework/runtime/host_memory.h"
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

/// Vectors and routers take next to no memory, and are the most sensitive to rounding.
bool is_large(const ParameterSpec& spec) { return spec.role != Role::kVector && spec.role != Role::kRouter; }

/// Ranks sum the gradients of their copies in one collective, whose tensors must all be fp32.
bool has_copies(const Layout& layout, const ParallelDims& dims) {
  return layout.shards() < dims.model.size() || layout.placement().ranks.size() > 1;
}

/// A weight that is only fetched from the host has a gatherer too, but its gradient is whole already.
bool reduces_gradient(const Weight::Gatherer* gatherer, const Weight::Shards& shards) {
  return gatherer != nullptr && shards.mesh.size() > 1;
}

Tensor zeros_for_optimizer(at::IntArrayRef shape, const at::TensorOptions& options, bool is_offloaded) {
  return is_offloaded ? offloaded_zeros(shape, options) : at::zeros(shape, options);
}

constexpr int64_t kFastSide = 16, kPaddedSide = 64;

/// A side that is shorter than one padded part is too short to matter, unless the recipe cannot take it otherwise.
Padding padding_of(const std::vector<ParameterSpec>& specs, const std::vector<Layout>& layouts,
                   const Context& context) {
  const std::optional<int64_t> axis = specs[0].padded_axis;
  if (!axis || context.dtype == at::kFloat || context.tuning.lora.rank > 0) return {};
  Shape parts;
  for (const Layout& layout : layouts) parts.push_back(layout.outer().box().sizes[*axis]);
  const bool is_wanted = parts[0] % kFastSide != 0 && (parts[0] > kPaddedSide || context.recipe->quantizes());
  return is_wanted ? Padding(*axis, parts) : Padding();
}

}  // namespace

Shape Padding::padded(at::IntArrayRef shape) const {
  Shape sizes = shape.vec();
  for (const int64_t part : is_on() ? parts_ : Shape()) sizes[axis_] += round_up(part, kPaddedSide) - part;
  return sizes;
}

Tensor Padding::add(const Tensor& x) const {
  if (!is_on()) return x;
  Tensors pieces;
  for (const Tensor& part : x.split_with_sizes(parts_, axis_)) {
    Shape zeros = part.sizes().vec();
    zeros[axis_] = round_up(zeros[axis_], kPaddedSide) - zeros[axis_];
    pieces.insert(pieces.end(), {part, part.new_zeros(zeros)});
  }
  return at::cat(pieces, axis_);
}

Tensor Padding::remove(const Tensor& padded) const {
  if (!is_on()) return padded;
  Tensors pieces;
  for (int64_t start = 0; const int64_t part : parts_)
    pieces.push_back(padded.narrow(axis_, std::exchange(start, start + round_up(part, kPaddedSide)), part));
  return at::cat(pieces, axis_);
}

Tensor Parameter::new_state(at::IntArrayRef shape, at::ScalarType dtype) const {
  return zeros_for_optimizer(shape, compute.local().options().dtype(dtype), is_offloaded);
}

void Parameter::initialise(uint64_t seed) const {
  const auto draw = [&](const Tensor& part, const Shape& offsets) {
    kernels::fill_normal(part, offsets, layout().global_shape(), random_key(seed, name), init.mean, init.deviation,
                         init.cutoff, init.is_uniform);
    return part;
  };
  const Tensor& shard = master.local();
  if (!first_values) {
    master.compact().store(draw(shard.to(at::kFloat), layout().box().offsets));
  } else if (!shard.is_meta()) {  // The function sees the whole tensor, so that it gives the same on any mesh.
    const Shape& shape = layout().global_shape();
    const SeededGenerator on_host(at::kCPU, random_key(seed, name));
    const SeededGenerator on_device(shard.device(), random_key(seed, name));
    Tensor whole;
    try {
      whole = first_values(draw(shard.new_empty(shape, at::kFloat), Shape(shape.size())));
    } catch (c10::Error& error) {
      error.add_context("in the first values of " + name);
      throw;
    }
    if (whole.sizes() != shape)
      throw Error("the first values of ", name, " are ", whole.sizes(), ", but it is ", at::IntArrayRef(shape));
    if (!whole.isfinite().all().item<bool>()) throw Error("the first values of ", name, " are not finite");
    master.assign(whole);
  }
  refresh();
}

void Parameter::refresh() const {
  if (has_compute_copy()) compute.local().copy_(master.local());
  if (quantized) kernels::requantize({*quantized}, {compute.local()});
}

Weight::Weight(const Context& context, const std::vector<ParameterSpec>& specs)
    : sums_in_bf16_(context.layers.sums_in_bf16) {
  if (specs.empty()) throw Error("a weight needs at least one parameter");
  const ParallelDims& dims = context.dims;
  shards_.mesh = layout_of(specs[0], context).cuts().back().mesh;
  shards_.gradient_mesh = shards_.mesh.name() == dims.efsdp.name() ? dims.efsdp_gradients : dims.dp_shard_gradients;
  std::vector<Layout> layouts;
  Shape shard_rows;
  const auto freezes = [&](const ParameterSpec& spec) {
    return spec.is_frozen || context.tuning.freezes(spec.name, spec.is_adapter);
  };
  Shape shape = with_rows(layout_of(specs[0], context).outer().box().sizes, 0);
  for (const ParameterSpec& spec : specs) {
    const Layout& layout = layouts.emplace_back(layout_of(spec, context));
    const Shape sizes = layout.outer().box().sizes;
    if (with_rows(sizes, shape[0]) != shape || spec.in_float32 != specs[0].in_float32)
      throw Error(spec.name, " cannot be stacked on ", specs[0].name, ": they differ in in_float32, or beyond axis 0");
    shape[0] += sizes[0];
    shard_rows.push_back(layout.padded_shape()[0]);
    is_frozen_ = is_frozen_ && freezes(spec);
  }

  const Shape shard_shape = with_rows(shape, c10::sum_integers(shard_rows));
  const at::ScalarType dtype = specs[0].in_float32 ? at::kFloat : context.dtype;
  const LayerOptions& options = context.layers;
  const bool is_offloaded = options.offloads && is_large(specs[0]);
  // A compact master is the bf16 weight itself, and perhaps the rest of its bits.
  const bool is_compact = !is_frozen_ && dtype == at::kBFloat16 && is_large(specs[0]);
  shards_.value = at::zeros(shard_shape, context.options().dtype(dtype));
  const Tensor master = is_frozen_ || is_compact || dtype == at::kFloat
                            ? shards_.value
                            : zeros_for_optimizer(shard_shape, context.options().dtype(at::kFloat), is_offloaded);
  const bool is_matrix = (specs[0].role == Role::kMatrix || specs[0].role == Role::kExpert) && !specs[0].is_adapter;
  const at::ScalarType gradient_dtype =
      is_matrix && dtype != at::kFloat && !has_copies(layouts[0], dims) ? options.matrix_gradient_dtype : at::kFloat;
  shards_.grad = is_frozen_ ? master.new_zeros({}, at::kFloat).expand(shard_shape)  // It takes no memory.
                            : master.new_zeros(shard_shape, gradient_dtype);
  for (int64_t i = 0, row = 0; i < std::ssize(specs); row += shard_rows[i++]) {
    const auto part = [&](const Tensor& all) { return ShardedTensor(all.narrow(0, row, shard_rows[i]), layouts[i]); };
    Parameter& parameter = parameters_.emplace_back(
        Parameter{specs[i].name, specs[i].role, part(master), part(shards_.grad), part(shards_.value)});
    parameter.is_offloaded = is_offloaded;
    if (is_compact && options.master_bits > 16) {
      parameter.master = {
          parameter.compute.padded(), layouts[i],
          parameter.new_state(layouts[i].box().sizes, options.master_bits == 32 ? at::kShort : at::kChar)};
    }
    parameter.is_frozen = freezes(specs[i]);
    parameter.is_adapter = specs[i].is_adapter;
    parameter.interleaved = specs[i].interleaved;
    parameter.init = specs[i].init;
    parameter.first_values = specs[i].first_values;
    if (context.first_weights != FirstWeights::kLoaded || !parameter.init.is_random() || parameter.is_adapter)
      parameter.initialise(context.seed);
  }

  padding_ = padding_of(specs, layouts, context);
  if (!specs[0].is_adapter) adapter_ = Adapter::of(context, *this, specs);
  value_ = shards_.value;
  if (shards_.mesh.size() > 1) make_whole(shape);
}

void Weight::make_whole(const Shape& shape) {
  shards_.whole = value_.new_empty(with_rows(shape, shards_.value.size(0) * shards_.mesh.size()));
  value_ = shards_.whole.narrow(0, 0, shape[0]).variable_data();  // Autograd must not take a new gather for a change.
  free_storage(shards_.whole);
}

Weight::~Weight() = default;

void Weight::start_use() const {
  if (PassState& pass = PassState::current(); pass.is_training && !is_frozen_) pass.has_met_trained_weight = true;
  if (const Placement& placement = parameters_[0].layout().placement(); !placement.is_here()) {
    throw InputError(parameters_[0].name, " is used in ", Activity::current(), " on pipeline rank ",
                     placement.pp.rank(), ", but lives on rank ", placement.ranks[0],
                     ". For every stage to get a copy, give it to the model, and leave its module out of parts().");
  }
}

OptionalTensor Weight::read(bool takes_quantized) const {
  start_use();
  if (stays_sharded_) throw Error(parameters_[0].name, " stays sharded, so only its own layer can read it");
  if (gatherer_ != nullptr) return gatherer_->read(takes_quantized);
  if (shards_.whole.defined()) throw Error(parameters_[0].name, " is used while it is not gathered");
  return takes_quantized ? if_defined(shards_.quantized) : std::nullopt;
}

const Tensor& Weight::value() const {
  read(/*takes_quantized=*/false);
  return value_;
}

Tensor Weight::quantized_or_value() const { return read(/*takes_quantized=*/true).value_or(value_); }

const Tensor& Weight::shard() const {
  start_use();
  return shards_.value;
}

Tensor Weight::tensor() {
  expect_gradient();
  // detach() makes the result that of an op, so that rhea can tell which block made it.
  const auto detached = [&] { return value().variable_data().detach(); };
  if (is_frozen_) return adapter_ ? detached() + adapter_->delta() : detached();
  return differentiable(
      {}, [&] { return Forward{{detached()}}; },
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

void Weight::offload_value() {
  shards_.value = offloaded_zeros(shards_.value.sizes(), shards_.value.options()).copy_(shards_.value);
  for (size_t i = 0; const ShardedTensor& part : by_parameter(shards_.value)) {
    Parameter& parameter = parameters_[i++];
    parameter.master = {part.padded(), part.layout(), parameter.master.compact().extra};
    parameter.compute = part;
  }
  if (!shards_.whole.defined()) make_whole(value_.sizes().vec());
}

// Only a step's own forward pass counts. A program that runs the model between steps must not move a buffer that the
// graph writes to.
void Weight::expect_gradient() {
  const PassState& pass = PassState::current();
  if (pass.block_runner == nullptr || !pass.is_training || pass.block_run == PassState::BlockRun::kRecomputation)
    return;
  if (std::exchange(expects_gradient_, true) && !sums_in_bf16_) widen_gradient();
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

bool Weight::drops_gradient() const {
  if (adapter_) {
    throw InputError("the layer of ", parameters_[0].name, " works out that gradient by itself, so it cannot take an ",
                     "adapter. Leave it out with lora.pattern, or let the layer use a Linear or Weight::tensor().");
  }
  return is_frozen_;
}

Weight::GradientTarget Weight::claim_shard_gradient() {
  if (drops_gradient()) return {shards_.grad.new_empty(shards_.grad.sizes()), false};
  require_open_gradient();
  const bool accumulate = has_gradient();
  if (accumulate) widen_gradient();  // For a layer that has not called expect_gradient().
  set_has_gradient(true);
  return {shards_.grad, accumulate};
}

Weight::GradientTarget Weight::claim_gradient() {
  if (drops_gradient()) return {shards_.grad.new_empty(value_.sizes()), false};
  if (!reduces_gradient(gatherer_, shards_)) return claim_shard_gradient();
  require_open_gradient();
  return gatherer_->claim_gradient();
}

/// Whether the next gradient is to be rounded into the shards. One that is gathered gets there by its reduction.
bool Weight::adds_in_bf16() const {
  return sums_in_bf16_ && !reduces_gradient(gatherer_, shards_) && has_gradient() &&
         shards_.grad.scalar_type() == at::kBFloat16;
}

void Weight::add_to_shards(const Tensor& term) {
  if (!has_gradient()) {
    shards_.grad.copy_(term);
  } else if (shards_.grad.scalar_type() == at::kFloat) {
    shards_.grad.add_(term);
  } else {
    kernels::add_stochastically(shards_.grad, term, ++terms_);
  }
  set_has_gradient(true);
}

void Weight::add_gradient(const Tensor& gradient) {
  if (drops_gradient()) return;
  require_open_gradient();
  if (adds_in_bf16()) return add_to_shards(gradient.view(value_.sizes()));
  const auto [buffer, accumulate] = claim_gradient();
  if (accumulate) {
    buffer.add_(gradient.view(value_.sizes()));
  } else {
    buffer.copy_(gradient.view(value_.sizes()));
  }
}

void Weight::defer_gradient(Tensors operands, std::function<void(const Tensors&, const GradientTarget&)> write,
                            std::function<bool(const Tensors&, const Tensor&, int64_t)> add) {
  if (drops_gradient()) return;
  // A matmul would round its sum to nearest, so under bf16 sums it writes a term of its own.
  auto work = [this, write = std::move(write), add = std::move(add)](const Tensors& kept) {
    if (!adds_in_bf16()) return write(kept, claim_gradient());
    require_open_gradient();
    if (add && add(kept, shards_.grad, terms_ + 1)) {
      ++terms_;
      return;
    }
    const Tensor term = at::empty_like(shards_.grad);
    write(kept, {term, /*accumulate=*/false});
    add_gradient(term);
  };
  DeferredGradients* deferred = PassState::current().deferred;
  if (deferred == nullptr) return work(operands);
  deferred->add(parameters_[0].name, std::move(operands), std::move(work));
}

void Weight::forget_gradient() {
  expects_gradient_ = is_closed_ = false;
  terms_ = 0;
  set_has_gradient(false);
  if (gatherer_ != nullptr) gatherer_->forget_gradient();
}

void Weight::set_has_gradient(bool has_gradient) {
  for (Parameter& parameter : parameters_) parameter.has_grad = has_gradient && !parameter.is_frozen;
}

}  // namespace rhea
