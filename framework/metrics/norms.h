#pragma once

#include "rhea/framework/base/text.h"
#include "rhea/kernels/common/tensor.h"

namespace rhea {

/// All the norms' names; the first kDefaultNorms are the default ones.
const Strings& norm_names();
constexpr int kDefaultNorms = 5;

/// The named norms of a whole matrix (outputs x inputs), or of the diagonal matrix of a vector. They are NaN if an
/// entry is not finite. This waits for the device.
///
/// Singular values come from the Gram matrix of the short side, in double precision. That squares the condition
/// number, and so resolves it up to about 1e7, where fp32 entries stop defining it anyway.
std::vector<double> matrix_norms(const Tensor& matrix, const Strings& names);

}  // namespace rhea
