#include "rhea/kernels/common/beside_collectives.h"

#include <ATen/ATen.h>

namespace rhea::kernels {
namespace {

thread_local bool is_beside_collectives = false;

}  // namespace

BesideCollectives::BesideCollectives(bool is_so) : before_(std::exchange(is_beside_collectives, is_so)) {}
BesideCollectives::~BesideCollectives() { is_beside_collectives = before_; }
bool BesideCollectives::is_on() { return is_beside_collectives; }

Tensor tile_counter(const Tensor& operand) {
  return is_beside_collectives ? operand.new_zeros({1}, at::kInt) : Tensor();
}

}  // namespace rhea::kernels
