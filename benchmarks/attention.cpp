// Forward and backward of one layer's attention. attention.py has the same shapes and documents in Python.
#include <ATen/ATen.h>
#include <torch/csrc/autograd/autograd.h>

#include <iostream>

#include "benchmarks.h"
#include "rhea/framework/nn/attention/function.h"
#include "rhea/framework/runtime/device.h"
#include "rhea/kernels/attention/backend.h"

namespace rhea {
namespace {

struct LayerShape {
  std::string name;
  int64_t batch, length, heads, kv_heads, size;
  int64_t value_size = size;
};

DocumentBounds documents_of(const LayerShape& s) { return DocumentBounds(first_tokens(s.batch, s.length, 500)); }

/// q, k and v are views of one tensor, as in the Attention layer.
std::function<void()> passes_of(const LayerShape& s, const AttentionSpec& spec) {
  const auto normal = [&](int64_t channels) {
    return at::randn({s.batch, s.length, channels}, at::TensorOptions(kGpu).dtype(at::kBFloat16));
  };
  const Shape widths{s.heads * s.size, s.kv_heads * s.size, s.kv_heads * s.value_size};
  Tensors heads = normal(c10::sum_integers(widths)).split_with_sizes(widths, 2);
  for (const int i : {0, 1, 2}) heads[i] = heads[i].unflatten(2, {i == 0 ? s.heads : s.kv_heads, -1});
  const Tensors t{heads[0].detach().requires_grad_(), heads[1].detach().requires_grad_(),
                  heads[2].detach().requires_grad_()};
  return [t, spec, grad = normal(s.heads * s.value_size).unflatten(2, {s.heads, -1})] {
    torch::autograd::grad({attention(t[0], t[1], t[2], spec).out}, t, {grad});
  };
}

}  // namespace

void time_attention() {
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  for (const int64_t length : {32'768, 131'072}) {
    const LayerShape s{str("8b at ", length), 1, length, 32, 8, 128};
    const auto passes = passes_of(s, {.documents = documents_of(s)});
    passes();
    std::cout << s.name << ", peak GiB: " << peak_memory(kGpu).allocated_bytes / 0x1p30 << '\n';
    report(s.name + ", documents", passes, Toggle::kOff);
  }
  for (const LayerShape& s : {LayerShape{"160m", 32, 1024, 12, 12, 64},
                              {"1b", 8, 2048, 32, 8, 64},
                              {"8b", 1, 8192, 32, 8, 128},
                              {"moe", 8, 2048, 8, 4, 128},
                              {"wide", 1, 8192, 16, 4, 256},
                              {"latent", 1, 8192, 16, 16, 192, 128}}) {
    const auto time = [&](const std::string& name, const AttentionSpec& spec, const kernels::AttentionBackend& other) {
      report(str(s.name, ", ", name), passes_of(s, spec));
      const kernels::PreferredAttention preferred(other);
      report(str(s.name, ", ", name, ", other"), passes_of(s, spec));
    };
    time("plain", {}, kernels::kCudnnAttention);
    time("documents", {.documents = documents_of(s)}, kernels::kPackedAttention);
    if (s.name == "8b") time("window", {.window = 1024}, kernels::kCudnnAttention);
  }
}

}  // namespace rhea
