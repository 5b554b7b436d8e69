#include "rhea/kernels/gemm/head/head_matmul.h"

#include "rhea/kernels/common/beside_collectives.h"
#include "rhea/kernels/common/op.h"
#include "rhea/kernels/gemm/head/launch.h"

namespace rhea::kernels {

bool suits_head_matmul(const Tensor& x, const Tensor& table) {
  const auto is_plain = [](const Tensor& t) {
    return t.scalar_type() == at::kBFloat16 && t.is_contiguous() && is_aligned(t);
  };
  return has_hopper_kernels(x) && is_plain(x) && is_plain(table) && x.size(0) >= kHeadTile / 2 &&
         x.size(1) >= kHeadTile / 2 && table.size(0) >= kHeadTile;
}

HeadLosses head_matmul(const Tensor& out, const Tensor& x, const Tensor& table, const Tensor& labels,
                       const Tensor& grad_scale, LogitCap cap, double z_loss) {
  const ArgCheck check("head_matmul");
  const int64_t rows = x.size(0), columns = table.size(0);
  check("table", table).like(x).shape({columns, x.size(1)});
  check("out", out).like(x).shape({rows, columns});
  check("labels", labels).beside(x).dtype(at::kLong).shape({rows}).contiguous();
  check("grad_scale", grad_scale).beside(x).scalar(at::kFloat);
  check.that(suits_head_matmul(x, table) && is_aligned(out) && out.stride(1) == 1, "these tensors do not suit it");
  const auto floats = [&](int64_t count) { return x.new_empty({count}, at::kFloat); };
  HeadLosses results{floats(rows), z_loss != 0 ? floats(rows) : Tensor(), floats(rows), at::empty_like(x)};
  const Tensors scratch{floats(rows), floats(rows), floats(rows * ceil_div(columns, kHeadTile) * 2),
                        x.new_empty({3}, at::kInt)};
  const HeadMatmulArgs args{.out = address(out),
                            .scaled_x = address(results.scaled_x),
                            .x = address(x),
                            .table = address(table),
                            .labels = address<int64_t>(labels),
                            .grad_scale = address<float>(grad_scale),
                            .rows = static_cast<int>(rows),
                            .dim = static_cast<int>(x.size(1)),
                            .columns = static_cast<int>(columns),
                            .out_stride = out.stride(0),
                            .curve = cap.curve,
                            .cap = static_cast<float>(cap.limit),
                            .z_loss = static_cast<float>(z_loss),
                            .losses = address<float>(results.losses),
                            .z_losses = address<float>(results.z_losses),
                            .row_factors = address<float>(results.row_factors),
                            .shifts = address<float>(scratch[0]),
                            .label_logits = address<float>(scratch[1]),
                            .partials = address<float>(scratch[2]),
                            .counters = address<int>(scratch[3]),
                            .deals_tiles = BesideCollectives::is_on()};
  RHEA_LAUNCH_ON_HOPPER(x, launch_head_matmul, args);
  return results;
}

void scale_rows_(const Tensor& x, const Tensor& row_factors) {
  const ArgCheck check("scale_rows_");
  check("x", x).dtype(at::kBFloat16).dims(2).contiguous();
  check("row_factors", row_factors).beside(x).dtype(at::kFloat).shape({x.size(0)}).contiguous();
  RHEA_LAUNCH_ON_HOPPER(x, launch_scale_rows, address(x), address<float>(row_factors), static_cast<int>(x.size(0)),
                        static_cast<int>(x.size(1)));
}

}  // namespace rhea::kernels
