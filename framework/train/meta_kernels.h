#pragma once

#include <memory>

namespace torch {
class Library;
}

namespace rhea {

/// While the result lives, some ops that rules need work on meta tensors. LibTorch defines their shapes only in Python.
std::shared_ptr<torch::Library> lend_meta_kernels();

}  // namespace rhea
