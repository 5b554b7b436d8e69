#include "rhea/framework/compile/fuser/trace.h"

#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>

#include "rhea/framework/base/error.h"

namespace rhea::fuser {
namespace {

bool overlap(const Tensor& a, const Tensor& b) {
  const auto end = [](const Tensor& x) {
    return at::detail::computeStorageNbytes(x.sizes(), x.strides(), x.element_size(), x.storage_offset());
  };
  const auto begin = [](const Tensor& x) { return static_cast<size_t>(x.storage_offset() * x.element_size()); };
  return a.has_storage() && b.has_storage() && a.is_alias_of(b) && begin(a) < end(b) && begin(b) < end(a);
}

bool is_same_view(const Tensor& a, const Tensor& b) {
  return a.const_data_ptr() == b.const_data_ptr() && a.dtype() == b.dtype() && a.sizes() == b.sizes() &&
         a.strides() == b.strides();
}

bool reads(const Expr& value, const Tensor& target) {
  return std::ranges::any_of(loads_of({value}), [&](const Expr& node) { return overlap(node->tensor, target); });
}

/// Whether each element of the result depends on that same element of each input, and on nothing else.
bool is_elementwise(const Expr& value) {
  return value->width == 0 && std::ranges::all_of(in_order({value}), [&](const Expr& node) {
           return node->shape == value->shape ? !node->args.empty() || node->op == "load"
                                              : node->shape.empty() && node->op != "load";
         });
}

}  // namespace

struct Trace::Deferred final : c10::TensorImpl {
  Deferred(const Tensor& layout, at::Device device)
      : TensorImpl(c10::DispatchKeySet({kKey, c10::computeDispatchKey(layout.scalar_type(), at::kStrided, device)}),
                   layout.dtype(), device) {
    set_sizes_and_strides(layout.sizes(), layout.strides());
    set_storage_access_should_throw();
  }

  void release_resources() override {
    TensorImpl::release_resources();
    value = {};
    real = base = Tensor();
  }

  const char* tensorimpl_type_name() const override { return "a tensor that rhea::compile has not computed"; }

  Deferred& root() { return base.defined() ? state_of(base)->root() : *this; }

  Expr value;
  Tensor real;  // Once computed.
  Tensor base;  // If it is a view of another deferred tensor.
  View view;
};

Trace::Deferred* Trace::state_of(const Tensor& tensor) {
  if (!tensor.defined() || !tensor.key_set().has(kKey)) return nullptr;
  if (tensor.requires_grad()) throw Error("a compiled function cannot call an autograd function of its own");
  return dynamic_cast<Deferred*>(tensor.unsafeGetTensorImpl());
}

bool Trace::is_deferred(const Tensor& tensor) { return state_of(resolved(tensor)) != nullptr; }

Tensor Trace::resolved(const Tensor& tensor) {
  const Deferred* state = state_of(tensor);
  return state != nullptr && state->real.defined() ? state->real : tensor;
}

Expr Trace::read(const Tensor& tensor) {
  const Tensor real = resolved(tensor);
  if (const Deferred* state = state_of(real)) return state->value;
  const auto written = std::ranges::find_if(assignments_, [&](const Assignment& a) { return overlap(a.target, real); });
  if (written != assignments_.end()) {
    if (is_same_view(written->target, real) && !(real.requires_grad() && at::GradMode::is_enabled()))
      return written->value;
    compute({});
  }
  for (const std::weak_ptr<Node>& known : loads_) {
    const Expr node{known.lock()};
    if (node && node->tensor.is_same(real) && (real.is_inference() || node->version == real._version())) return node;
  }
  return remember(load(real));
}

Expr Trace::remember(const Expr& load) {
  loads_.push_back(load);
  return load;
}

Tensor Trace::wrap(const Expr& value, const Tensor& layout, at::Device device) {
  Tensor tensor = at::detail::make_tensor<Deferred>(layout, device);
  state_of(tensor)->value = value;
  deferred_.emplace_back(tensor.getIntrusivePtr());
  has_gradients_ = has_gradients_ || value->needs_grad;
  return tensor;
}

Tensor Trace::defer(const Expr& value, at::ScalarType dtype, at::Device device) {
  return wrap(value, at::detail::empty_meta(value->shape, dtype), device);
}

Tensor Trace::view(const Tensor& tensor, const View& view) {
  const Expr value = read(tensor);
  const Tensor layout = view(at::detail::empty_strided_meta(tensor.sizes(), tensor.strides(), tensor.scalar_type()));
  const auto keeps_its_strides = [&](const Expr& node) { return node->tensor.strides() == tensor.strides(); };
  const Exprs loads = loads_of({value});
  if (layout.numel() == 0 || loads.empty() || !is_elementwise(value) || !std::ranges::all_of(loads, keeps_its_strides))
    return view(compute({tensor})[0]);
  const Expr viewed = with_tensors(value, view);
  for (const Expr& node : loads_of({viewed})) remember(node);
  Tensor result = wrap(viewed, layout, tensor.device());
  state_of(result)->base = tensor;
  state_of(result)->view = view;
  return result;
}

std::vector<Trace::Deferred*> Trace::live() const {
  std::vector<Deferred*> all;
  for (const auto& weak : deferred_) {
    auto* state = dynamic_cast<Deferred*>(weak.lock().get());
    if (state != nullptr && !state->real.defined()) all.push_back(state);
  }
  return all;
}

bool Trace::assign(const Tensor& tensor, const Expr& value) {
  const Tensor target = resolved(tensor);
  if (Deferred* state = state_of(target)) {
    const auto is_relative = [&](Deferred* other) { return other != state && &other->root() == &state->root(); };
    // Without grad mode, the gradient passes to the old value as if nothing had happened.
    if (std::ranges::any_of(live(), is_relative) || (state->value->needs_grad && !at::GradMode::is_enabled()))
      return false;
    has_gradients_ = has_gradients_ || value->needs_grad;
    state->value = value;
    return true;
  }
  if (value->needs_grad || (target.requires_grad() && at::GradMode::is_enabled())) return false;
  std::erase_if(assignments_, [&](const Assignment& a) { return is_same_view(a.target, target); });
  assignments_.push_back({target, value});
  return true;
}

void Trace::preserve(const Tensor& target) {
  const at::ThreadLocalStateGuard without_later_guards(at_start_);
  const at::AutoGradMode recording(true);
  for (const std::weak_ptr<Node>& known : loads_) {
    const Expr node{known.lock()};
    if (!node || !overlap(node->tensor, target)) continue;
    node->tensor = node->tensor.clone();
    node->version = node->tensor._version();
  }
}

/// An assignment needs no copy of the old values if one kernel does all the reading, each thread at its own elements.
void Trace::protect_readers(const std::vector<Assignment>& writes, std::vector<Deferred*>& wanted) {
  for (const Assignment& write : writes) {
    Exprs readers;
    std::vector<Deferred*> bystanders;
    for (const Assignment& other : writes) readers.push_back(other.value);
    for (Deferred* state : live()) {
      readers.push_back(state->root().value);
      if (reads(state->value, write.target)) bystanders.push_back(&state->root());
    }
    const auto is_safe = [&](const Expr& reader) {
      return std::ranges::all_of(loads_of({reader}), [&](const Expr& node) {
        return !overlap(node->tensor, write.target) ||
               (is_same_view(node->tensor, write.target) && reader->domain() == write.value->domain());
      });
    };
    if (has_gradients_ || !std::ranges::all_of(readers, is_safe)) {
      preserve(write.target);
    } else {
      wanted.insert(wanted.end(), bystanders.begin(), bystanders.end());
    }
  }
}

/// Its views become views of the real tensor, so that a later change to one shows in all.
void Trace::settle(Deferred& tensor, const Tensor& real) {
  tensor.real = real;
  tensor.value = {};
  for (Deferred* other : live()) {
    if (other->base.unsafeGetTensorImpl() == &tensor) settle(*other, other->view(real));
  }
}

Tensors Trace::compute(const Tensors& tensors) {
  const at::ThreadLocalStateGuard without_later_guards(at_start_);
  const at::AutoGradMode recording(true);  // What was traced without it is detached.
  const std::vector<Assignment> writes = std::exchange(assignments_, {});
  std::vector<Deferred*> wanted;
  for (const Tensor& tensor : tensors) {
    if (is_deferred(tensor)) wanted.push_back(&state_of(tensor)->root());
  }
  protect_readers(writes, wanted);

  struct Job {
    Group group;
    std::vector<Deferred*> owners;
  };
  std::vector<Job> jobs;
  const auto add = [&](const Expr& value, const Tensor& target, Deferred* owner) {
    const auto fits = [&](const Job& job) {
      const Group::Result& first = job.group.results[0];
      return job.group.domain == value->domain() && first.target.device() == target.device() &&
             first.value->needs_grad == value->needs_grad;
    };
    const auto found = std::ranges::find_if(jobs, fits);
    Job& job = found != jobs.end() ? *found : jobs.emplace_back(Job{{value->domain(), {}, dump_dir_}});
    job.group.results.push_back({value, target});
    job.owners.push_back(owner);
  };
  for (auto state = wanted.begin(); state != wanted.end(); ++state) {
    if (std::find(wanted.begin(), state, *state) == state)
      add((*state)->value, at::empty((*state)->sizes(), at::TensorOptions((*state)->device()).dtype((*state)->dtype())),
          *state);
  }
  for (const auto& [target, value] : writes) add(value, target, nullptr);
  for (const auto& [group, owners] : jobs) {
    const Tensors results = group.run_differentiably();
    for (size_t i = 0; i < owners.size(); ++i) {
      if (owners[i] != nullptr) settle(*owners[i], results[i]);
    }
  }
  for (const Assignment& write : writes) write.target.unsafeGetTensorImpl()->bump_version();
  std::erase_if(loads_, [](const std::weak_ptr<Node>& known) { return known.expired(); });

  Tensors results;
  for (const Tensor& tensor : tensors) results.push_back(resolved(tensor));
  return results;
}

}  // namespace rhea::fuser
