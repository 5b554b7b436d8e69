#include "rhea/kernels/embedding/embedding.h"

#include "rhea/kernels/common/op.h"
#include "rhea/kernels/embedding/launch.h"

namespace rhea::kernels {
namespace {

Tensor tokens_in_table(const Tensor& rows, const Tensor& table) {
  return ((rows >= 0) & (rows < table.size(0))).nonzero().squeeze(1);
}

Tensor forward_twin(const Tensor& table, const Tensor& rows) {
  const Tensor tokens = tokens_in_table(rows, table);
  return table.new_zeros({rows.size(0), table.size(1)})
      .index_copy_(0, tokens, table.index_select(0, rows.index_select(0, tokens)));
}

void backward_twin(const Tensor& grad_table, const Tensor& grad, const Tensor& rows, bool accumulate) {
  const Tensor tokens = tokens_in_table(rows, grad_table);
  if (!accumulate) grad_table.zero_();
  grad_table.index_add_(0, rows.index_select(0, tokens), grad.index_select(0, tokens).to(at::kFloat));
}

Tensor forward(const Tensor& table, const Tensor& ids, int64_t first_id) {
  const ArgCheck check("embedding");
  check("table", table).floating().dims(2).contiguous();
  check("ids", ids).beside(table).dtype(at::kLong).dims(1).contiguous();
  if (table.is_cpu()) return forward_twin(table, ids - first_id);

  Tensor out = table.new_empty({ids.size(0), table.size(1)});
  const EmbeddingArgs args{.out = address(out),
                           .table = address(table),
                           .ids = address<int64_t>(ids),
                           .tokens = ids.size(0),
                           .rows = table.size(0),
                           .width = table.size(1),
                           .first_id = first_id,
                           .dtype = dtype_of(table)};
  if (out.is_cuda()) RHEA_LAUNCH(out, launch_embedding, args);
  return out;
}

void backward(const Tensor& grad_table, const Tensor& grad, const Tensor& ids, int64_t first_id, bool accumulate) {
  const ArgCheck check("embedding_backward_into");
  check("grad_table", grad_table).dtype(at::kFloat).dims(2).contiguous();
  check("ids", ids).beside(grad_table).dtype(at::kLong).dims(1).contiguous();
  check("grad", grad).beside(grad_table).floating().shape({ids.size(0), grad_table.size(1)}).contiguous();
  if (grad.is_cpu()) backward_twin(grad_table, grad, ids - first_id, accumulate);
  if (!grad.is_cuda()) return;

  const int64_t rows = grad_table.size(0);
  // 32-bit keys halve the radix sort's passes.
  const auto [sorted, order] = ids.to(at::kInt).sort(/*stable=*/true, /*dim=*/0, /*descending=*/false);
  const Tensor starts = at::searchsorted(sorted, at::arange(first_id, first_id + rows + 1, sorted.options()));
  const EmbeddingBackwardArgs args{.grad_table = address<float>(grad_table),
                                   .grad = address(grad),
                                   .order = address<int64_t>(order),
                                   .starts = address<int64_t>(starts),
                                   .rows = rows,
                                   .width = grad.size(1),
                                   .accumulate = accumulate,
                                   .dtype = dtype_of(grad)};
  RHEA_LAUNCH(grad, launch_embedding_backward, args);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(rhea, library) {
  define<forward>(library, "embedding(Tensor table, Tensor ids, int first_id) -> Tensor");
  define<backward>(library,
                   "embedding_backward_into(Tensor(a!) grad_table, Tensor grad, Tensor ids, int first_id, "
                   "bool accumulate) -> ()");
}

Tensor embedding(const Tensor& table, const Tensor& ids, int64_t first_id) {
  return call<forward>("rhea::embedding", table, ids, first_id);
}

void embedding_backward_into(const Tensor& grad_table, const Tensor& grad, const Tensor& ids, int64_t first_id,
                             bool accumulate) {
  call<backward>("rhea::embedding_backward_into", grad_table, grad, ids, first_id, accumulate);
}

}  // namespace rhea::kernels
