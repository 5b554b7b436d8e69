#include "rhea/framework/distributed/mesh.h"

#include <ATen/ATen.h>

#include "rhea/framework/base/error.h"

namespace rhea {
namespace {

Tensor empty_with_rows(const Tensor& like, int64_t rows) {
  Shape shape = like.sizes().vec();
  shape.at(0) = rows;
  return like.new_empty(shape);
}

Pending copy_each(const Tensors& to, const Tensors& from) {
  for (size_t i = 0; i < to.size(); ++i) to[i].copy_(from[i].view_as(to[i]));
  return {};
}

}  // namespace

Pending Communicator::send(const Tensors& /*tensors*/, int /*member*/) {
  throw Error("this communicator cannot send, which a pipeline needs");
}

Pending Communicator::receive(const Tensors& /*tensors*/, int /*member*/) {
  throw Error("this communicator cannot receive, which a pipeline needs");
}

std::string Mesh::communicator_name() const {
  return str(size_, "x", stride_, "+", world_rank_of(0), "/", static_cast<int>(purpose_));
}

Communicator& Mesh::communicator() const {
  if (!communicator_) throw Error("the mesh ", name_, " of ", size_, " ranks is not connected");
  return *communicator_;
}

void Mesh::check_pieces(const Tensors& wholes, const Tensors& pieces) const {
  bool fits = wholes.size() == pieces.size();
  for (size_t i = 0; fits && i < wholes.size(); ++i) {
    fits = wholes[i].numel() == pieces[i].numel() * size_ && wholes[i].is_contiguous() && pieces[i].is_contiguous();
  }
  if (!fits)
    throw Error("a collective on ", name_, " needs contiguous tensors that split into ", size_, " equal pieces");
}

Tensor Mesh::all_gather(const Tensor& piece) const {
  if (size_ == 1) return piece;
  Tensor whole = empty_with_rows(piece, piece.size(0) * size_);
  start_all_gather({whole}, {piece.contiguous()}).wait();
  return whole;
}

Tensor Mesh::reduce_scatter(const Tensor& whole) const {
  if (size_ == 1) return whole;
  Tensor piece = empty_with_rows(whole, whole.size(0) / size_);
  start_reduce_scatter({piece}, {whole.contiguous()}).wait();
  return piece;
}

Tensor Mesh::all_to_all(const Tensor& sent, const Shape& receive_counts, const Shape& send_counts) const {
  Tensor received;
  start_all_to_all(received, sent, receive_counts, send_counts).wait();
  return received;
}

Pending Mesh::start_all_to_all(Tensor& received, const Tensor& sent, const Shape& receive_counts,
                               const Shape& send_counts) const {
  if (std::ssize(send_counts) != size_ || std::ssize(receive_counts) != size_ ||
      c10::sum_integers(send_counts) != sent.size(0)) {
    throw Error("an all-to-all on ", name_, " needs ", size_, " counts that add up to the rows sent");
  }
  received = size_ == 1 ? sent : empty_with_rows(sent, c10::sum_integers(receive_counts));
  return size_ == 1 ? Pending() : communicator().all_to_all(received, sent.contiguous(), receive_counts, send_counts);
}

Pending Mesh::start_all_gather(const Tensors& wholes, const Tensors& pieces) const {
  check_pieces(wholes, pieces);
  return size_ == 1 || wholes.empty() ? copy_each(wholes, pieces) : communicator().all_gather(wholes, pieces);
}

Pending Mesh::start_reduce_scatter(const Tensors& pieces, const Tensors& wholes) const {
  check_pieces(wholes, pieces);
  return size_ == 1 || wholes.empty() ? copy_each(pieces, wholes) : communicator().reduce_scatter(pieces, wholes);
}

Pending Mesh::start_all_reduce(const Tensors& tensors) const {
  return size_ == 1 || tensors.empty() ? Pending() : communicator().all_reduce(tensors);
}

Pending Mesh::start_send(const Tensors& tensors, int member) const {
  return tensors.empty() ? Pending() : communicator().send(tensors, member);
}

Pending Mesh::start_receive(const Tensors& tensors, int member) const {
  return tensors.empty() ? Pending() : communicator().receive(tensors, member);
}

}  // namespace rhea
