#include "rhea/framework/nn/sequence_parallel.h"

#include <ATen/ATen.h>

#include "rhea/framework/nn/matmul/matmul.h"
#include "rhea/framework/runtime/autograd.h"
#include "rhea/framework/runtime/set_for_now.h"

namespace rhea {
namespace {

using Collective = std::function<Tensor(const Mesh&, const Tensor&)>;

Tensor summed_copy(const Mesh& mesh, const Tensor& x) {
  Tensor copy = x.clone(at::MemoryFormat::Contiguous);
  mesh.all_reduce(copy);
  return copy;
}

Tensor exchange(const Tensor& x, const Mesh& tp, const Collective& forward, const Collective& backward) {
  if (tp.size() == 1) return x;
  return differentiable(
      {x}, [&] { return Forward{{forward(tp, x)}}; },
      [tp, backward](const Tensors& grads, const Tensors& /*saved*/) { return Tensors{backward(tp, grads[0])}; })[0];
}

}  // namespace

Tensor gather_tokens(const Tensor& share, const Mesh& tp) {
  return exchange(share, tp, &Mesh::all_gather, &Mesh::reduce_scatter);
}

Tensor scatter_tokens(const Tensor& partial, const Mesh& tp) {
  return exchange(partial, tp, &Mesh::reduce_scatter, &Mesh::all_gather);
}

Tensor sum_over_ranks(const Tensor& x, const Mesh& tp) { return exchange(x, tp, summed_copy, summed_copy); }

// Rank r's share is the r-th run of S rows. Chunk c is the c-th part of every rank's share, so that one ordinary gather
// brings it, and one reduce-scatter takes it back:
//
//   all tokens:  [ a0 a1 | b0 b1 ]      chunk 0: [ a0 b0 ]      chunk 1: [ a1 b1 ]

namespace {

/// LibTorch copies a strided tensor one element at a time, so this makes the elements 16 bytes wide where it can.
void copy_rows(const Tensor& to, const Tensor& from) {
  const auto fits = [](const Tensor& x) { return (x.size(-1) | x.storage_offset()) * x.element_size() % 16 == 0; };
  fits(to) && fits(from) ? to.view(at::kComplexDouble).copy_(from.view(at::kComplexDouble)) : to.copy_(from);
}

class Chunking {
 public:
  Chunking(const Context& context, const Tensor& x, Tokens has)
      : tp_(context.dims.tp), share_(has == Tokens::kAll ? x.size(0) / tp_.size() : x.size(0)) {
    // A product with fewer rows leaves multiprocessors idle, and more chunks hide hardly more.
    constexpr int64_t kFewestRows = 4096;
    constexpr int64_t kMostChunks = 4;
    const int64_t wanted = context.layers.tensor_chunks > 0
                               ? context.layers.tensor_chunks
                               : std::clamp<int64_t>(share_ * tp_.size() / kFewestRows, 1, kMostChunks);
    part_ = std::max<int64_t>(1, round_up(ceil_div(share_, wanted), context.recipe->token_multiple()));
  }

  int count() const { return static_cast<int>(std::max<int64_t>(1, ceil_div(share_, part_))); }

  /// A tensor for the rows of chunk c, or for those of `tokens`, as wide as `like`.
  Tensor blank(const Tensor& like, int c) const {
    return like.new_empty({tp_.size() * std::min(part_, share_ - c * part_), like.size(1)});
  }
  Tensor blank(const Tensor& like, Tokens tokens) const {
    return like.new_empty({share_ * (tokens == Tokens::kAll ? tp_.size() : 1), like.size(1)});
  }

  /// Starts to fill chunk c from `x`.
  Pending read(const Tensor& chunk, int c, const Tensor& x, Tokens has) const {
    if (has == Tokens::kShare) return tp_.start_all_gather({chunk}, {part_of(x, 0, c)});
    copy_rows(by_rank(chunk), part_of(by_rank(x), 1, c));
    return {};
  }

  /// Starts to put chunk c into `y`: as it is, or summed over the ranks.
  Pending write(const Tensor& chunk, int c, const Tensor& y, Tokens has) const {
    if (has == Tokens::kShare) return tp_.start_reduce_scatter({part_of(y, 0, c)}, {chunk.contiguous()});
    copy_rows(part_of(by_rank(y), 1, c), by_rank(chunk.contiguous()));
    return {};
  }

 private:
  Tensor by_rank(const Tensor& rows) const { return rows.unflatten(0, {tp_.size(), -1}); }
  Tensor part_of(const Tensor& shares, int axis, int c) const { return shares.slice(axis, c * part_, (c + 1) * part_); }

  Mesh tp_;
  int64_t share_, part_;
};

/// The autograd graph of `f` on one chunk. Its gradients enter and leave through `ends`.
class ChunkGraph {
 public:
  Tensor forward(const Tensor& rows, const std::function<Tensor(const Tensor&)>& f) {
    const auto keep_gradient = [ends = ends_](const Tensors& grads, const Tensors& /*saved*/) {
      ends->input_grad = grads[0];
      return Tensors{};
    };
    const auto give_gradient = [ends = ends_](const Tensors& /*grads*/, const Tensors& /*saved*/) {
      return Tensors{std::exchange(ends->output_grad, {})};
    };
    // Autograd must not take a second gather into `rows` for a change.
    const Tensor y = f(differentiable({}, [&] { return Forward{{rows.variable_data()}}; }, keep_gradient)[0]);
    root_ = differentiable({y}, [&] { return Forward{{y.new_empty({0})}}; }, give_gradient)[0];
    return y.detach();
  }

  /// The weights' gradients go to `deferred`, unless a schedule defers them anyway.
  Tensor backward(Tensor grad, DeferredGradients& deferred) {
    DeferredGradients*& queue = PassState::current().deferred;
    const auto later = set_for_now(queue, queue != nullptr ? queue : &deferred);
    ends_->output_grad = std::move(grad);
    const Tensor root = std::exchange(root_, {});
    backpropagate({root}, {root.detach()});
    return std::exchange(ends_->input_grad, {});
  }

 private:
  struct Ends {
    Tensor input_grad, output_grad;
  };

  std::shared_ptr<Ends> ends_ = std::make_shared<Ends>();
  Tensor root_;  // Empty. It owns the graph.
};

class ChunkedFunction {
 public:
  ChunkedFunction(const Context& context, const Tensor& x, Tokens from, Tokens to)
      : context_(context),
        chunking_(context, x, from),
        from_(from),
        to_(to == Tokens::kAll ? to : Tokens::kShare),
        is_unread_(to == Tokens::kUnreadShare),
        // A recomputed block's backward pass follows at once, so it may as well keep what it has gathered.
        keeps_inputs_(PassState::current().block_run == PassState::BlockRun::kRecomputation),
        chunks_(chunking_.count()) {}

  Tensor forward(const Tensor& x, const std::function<Tensor(const Tensor&)>& f) {
    const at::AutoGradMode recording(at::GradMode::is_enabled() &&
                                     PassState::current().block_run != PassState::BlockRun::kFirstOfTwo);
    for (int c = 0; c < std::ssize(chunks_); ++c) {
      chunks_[c].input = chunking_.blank(x, c);
      chunks_[c].arrival = chunking_.read(chunks_[c].input, c, x, from_);
    }
    Tensor y;
    for (int c = 0; c < std::ssize(chunks_); ++c) {
      Chunk& chunk = chunks_[c];
      chunk.arrival.wait();
      const Tensor result = chunk.graph.forward(chunk.input, f);
      if (!y.defined()) y = chunking_.blank(result, to_);
      if (!is_unread_) chunk.departure = chunking_.write(result, c, y, to_);
      if (!keeps_inputs_) free_storage(chunk.input);
    }
    for (Chunk& chunk : chunks_) chunk.departure.wait();
    return is_unread_ ? y.new_full({}, NAN).expand_as(y) : y;
  }

  Tensor backward(const Tensor& grad, const Tensor& x) {
    for (int c = 0; c < std::ssize(chunks_); ++c) {
      Chunk& chunk = chunks_[c];
      chunk.grad = chunking_.blank(grad, c);
      chunk.grad_arrival = chunking_.read(chunk.grad, c, grad, to_);
      if (keeps_inputs_) continue;
      allocate_storage(chunk.input);
      chunk.arrival = chunking_.read(chunk.input, c, x, from_);
    }
    const Tensor input_grad = chunking_.blank(x, from_);
    for (int c = 0; c < std::ssize(chunks_); ++c) {
      Chunk& chunk = chunks_[c];
      DeferredGradients weight_gradients;  // Only they read the input, unless the recipe copies it first.
      if (context_.recipe->quantizes()) chunk.arrival.wait();
      chunk.grad_arrival.wait();
      const Tensor result = chunk.graph.backward(std::move(chunk.grad), weight_gradients);
      chunk.departure = chunking_.write(result, c, input_grad, from_);
      chunk.arrival.wait();
      weight_gradients.run();
      chunk.input.reset();
    }
    for (Chunk& chunk : chunks_) chunk.departure.wait();
    return input_grad;
  }

 private:
  struct Chunk {
    Tensor input, grad;
    Pending arrival, grad_arrival, departure;
    ChunkGraph graph;
  };

  const Context& context_;
  Chunking chunking_;
  Tokens from_, to_;
  bool is_unread_, keeps_inputs_;
  std::vector<Chunk> chunks_;
};

}  // namespace

Tensor over_all_tokens(const Context& context, const Tensor& x, Tokens from, Tokens to,
                       const std::function<Tensor(const Tensor&)>& f) {
  if (context.dims.tp.size() == 1) return f(x);
  const Tensor rows = x.contiguous();
  const auto function = std::make_shared<ChunkedFunction>(context, rows, from, to);
  const Tensor y = function->forward(rows.detach(), f);
  const auto backward = [function](const Tensors& grads, const Tensors& saved) {
    return Tensors{function->backward(grads[0], saved[0].detach())};
  };
  return differentiable({rows}, [&] { return Forward{{y}, {rows}}; }, backward)[0];
}

}  // namespace rhea
