#include "rhea/framework/parallel/fsdp.h"

#include "rhea/framework/base/error.h"

namespace rhea {

Fsdp::Fsdp(Model& model, const StageOptions& options)
    : model_(model), reshard_(options.reshard), options_{options.bucket_blocks, options.gathers_quantized} {
  std::set<Weight*> taken;
  for (const Module* module : model.modules()) {
    if (dynamic_cast<const Block*>(module) == nullptr && module != &model.head()) continue;
    for (Weight* weight : module->weights()) {
      if (!taken.insert(weight).second)
        throw Error("the block ", module->path(), " lies inside another; blocks cannot nest");
    }
    bucket_of_[module] = &buckets_.emplace_back(module->weights(), model.context(), options_);
  }
  Weights others = model.weights();
  std::erase_if(others, [&](Weight* weight) { return taken.contains(weight); });
  buckets_.emplace_front(std::move(others), model.context(), options_);
}

std::vector<Bucket*> Fsdp::buckets() {
  std::vector<Bucket*> all;
  all.reserve(buckets_.size());
  for (Bucket& bucket : buckets_) all.push_back(&bucket);
  return all;
}

void Fsdp::before_use(Bucket& bucket, Bucket* next) const {
  bucket.start_gather();
  if (next != nullptr && options_.coalesces) next->start_gather();
  bucket.gather();
}

// A pipeline needs the weights again for the next micro-batch. One stage needs only the last bucket's at once.
void Fsdp::after_forward(Bucket& bucket, bool is_last) const {
  using enum ParallelismOptions::Reshard;
  const bool is_needed_soon =
      Context::is_training && (reshard_ == kNever || keeps_ != ParallelismOptions::Keep::kNothing || is_last);
  if (reshard_ == kAlways || (model_.context().dims.pp.size() == 1 && !is_needed_soon)) bucket.release();
}

void Fsdp::after_backward(Bucket& bucket) const {
  if (reshard_ == ParallelismOptions::Reshard::kAlways) bucket.release();
}

void Fsdp::keep_between_passes(ParallelismOptions::Keep keep) {
  keeps_ = keep;
  options_.keeps_gradients = keep == ParallelismOptions::Keep::kWeightsAndGradients;
}

// The root's weights stay until the end of the step.
void Fsdp::reduce(Bucket& bucket, bool is_last) {
  if (is_last || (keeps_ == ParallelismOptions::Keep::kNothing && &bucket != &root())) bucket.release();
  if (!is_last && !bucket.has_gradients()) return;
  finish_reduce();
  bucket.start_reduce();
  reducing_ = &bucket;
  is_last_reduction_ = is_last;
}

void Fsdp::finish_reduce() {
  Bucket* bucket = std::exchange(reducing_, nullptr);
  if (bucket == nullptr) return;
  bucket->finish_reduce();
  if (is_last_reduction_ && summed_.insert(bucket).second)
    std::ranges::move(bucket->start_replica_sum(), std::back_inserter(replica_sums_));
}

void Fsdp::finish_step() {
  for (Bucket& bucket : buckets_) reduce(bucket, /*is_last=*/true);  // For most of them there is nothing left to do.
  finish_reduce();
  for (Pending& sum : std::exchange(replica_sums_, {})) sum.wait();
  summed_.clear();
  sum_over_tp();
}

void Fsdp::release_all() {
  for (Bucket& bucket : buckets_) bucket.release();
}

/// A parameter that TP does not cut has seen only this rank's tokens or heads.
void Fsdp::sum_over_tp() const {
  const ParallelDims& dims = model_.context().dims;
  Tensors partial;
  for (const Parameter* parameter : model_.parameters()) {
    if (parameter->has_grad && parameter->layout().shards() < dims.model.size())
      partial.push_back(parameter->grad.padded());
  }
  dims.tp.start_all_reduce(partial).wait();
}

}  // namespace rhea
