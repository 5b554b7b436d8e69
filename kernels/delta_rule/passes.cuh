// The kernels of a forward and of a backward pass, in their order.
#pragma once

#include "rhea/kernels/delta_rule/gradients.cuh"
#include "rhea/kernels/delta_rule/scan.cuh"
#include "rhea/kernels/delta_rule/solve.cuh"

namespace rhea::kernels::delta {

/// With as many stages as the GPU's shared memory holds. One fits on any.
template <class Shape, class Ops>
void launch_staged(void (*kernel)(Params<Ops>), int64_t blocks, unsigned threads, Params<Ops> p, Stream stream) {
  static_assert(Shape::bytes(1) <= 99 << 10);
  const auto limit = static_cast<uint32_t>(device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin));
  for (p.stages = Shape::kMostStages; Shape::bytes(p.stages) > limit;) --p.stages;
  launch_with_tiles(kernel, blocks, threads, Shape::bytes(p.stages), stream, p);
}

template <Scan Pass, class Ops>
void scan(const Params<Ops>& p, Stream stream) {
  using Shape = ScanShape<Pass>;
  const DeltaRuleArgs& a = p.args.forward;
  const int64_t blocks = int64_t{a.v.batch} * Shape::segments(a) * a.v.heads * Shape::slices(a);
  if (blocks > 0) launch_staged<Shape>(scan_kernel<Ops, Pass>, blocks, kWarpgroup, p, stream);
}

template <class Ops>
Params<Ops> params_of(const DeltaRuleArgs& a) {
  return {.q = Ops::heads(a.q), .k = Ops::heads(a.k), .v = Ops::heads(a.v), .out = Ops::heads(a.out), .args = {a}};
}

template <class Ops>
void forward(const DeltaRuleArgs& a, Stream stream) {
  const auto p = params_of<Ops>(a);
  launch_with_tiles(solve_kernel<Ops>, int64_t{a.v.batch} * a.chunks * a.v.heads, kWarpgroup, SolveMemory::kBytes,
                    stream, p);
  scan<Scan::kSummaries>(p, stream);
  scan<Scan::kOutputs>(p, stream);
}

template <class Ops>
void backward(const DeltaRuleBackwardArgs& args, Stream stream) {
  auto p = params_of<Ops>(args.forward);
  p.grad_out = Ops::heads(args.grad_out);
  p.grad_q = Ops::heads(args.grad_q);
  p.grad_k = Ops::heads(args.grad_k);
  p.grad_v = Ops::heads(args.grad_v);
  p.args = args;
  scan<Scan::kStates>(p, stream);
  scan<Scan::kGradSummaries>(p, stream);
  scan<Scan::kGradients>(p, stream);
  const int blocks = std::min(GradientShape::jobs(args.forward), device_attribute(cudaDevAttrMultiProcessorCount));
  launch_staged<GradientShape>(gradients_kernel<Ops>, blocks, 2 * kWarpgroup, p, stream);
}

}  // namespace rhea::kernels::delta
