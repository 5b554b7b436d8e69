#pragma once

#include <memory>

namespace torch {
class Library;
}

namespace rhea {

/// While the result lives, the ops work on meta tensors whose shapes LibTorch defines only in Python.
std::shared_ptr<torch::Library> lend_meta_kernels();

}  // namespace rhea
