#include "rhea/framework/parallel/links.h"

#include <ATen/ATen.h>

#include "rhea/framework/base/error.h"
#include "rhea/framework/runtime/host_transfer.h"

namespace rhea {
namespace {

Json describe(const Boundary& message) {
  Json description = Json::object();
  for (const auto& [name, tensor] : message) {
    description[name] = {{"shape", tensor.sizes().vec()},
                         {"dtype", static_cast<int>(tensor.scalar_type())},
                         {"requires_grad", tensor.requires_grad()}};
  }
  return description;
}

/// Those with no element need not travel.
Tensors payload_of(const Boundary& message) {
  Tensors tensors;
  for (const auto& [name, tensor] : message) {
    if (tensor.numel() > 0) tensors.push_back(tensor.detach().contiguous());
  }
  return tensors;
}

std::string first_difference(const Json& a, const Json& b) {
  for (const Json* side : {&a, &b}) {
    for (const auto& item : side->items()) {
      if (a.value(item.key(), Json()) != b.value(item.key(), Json()))
        return item.key() == kStream ? "the residual stream" : "the side tensor " + quote(item.key());
    }
  }
  return "";
}

}  // namespace

void Links::send(const std::string& route, int rank, const Boundary& message) {
  for (const auto& [name, tensor] : message) {
    if (tensor.device() != device_)
      throw InputError("the side tensor ", quote(name), " is on ", tensor.device(), ", but the model on ", device_);
  }
  const Json description = describe(message);
  if (const auto [known, is_new] = descriptions_.emplace(route, description); is_new) {
    send_description(description, rank);
  } else if (known->second != description) {
    throw InputError(route, " differ from those of the first micro-batch, in ",
                     first_difference(known->second, description),
                     ". A pipeline needs the same names, shapes and dtypes every time.");
  }
  start(pp_.start_send(payload_of(message), rank));
}

Links::Incoming Links::receive(const std::string& route, int rank) {
  if (!descriptions_.contains(route)) descriptions_[route] = receive_description(rank);
  Boundary message;
  for (const auto& item : descriptions_[route].items()) {
    const Json& tensor = item.value();
    const auto options = at::device(device_).dtype(static_cast<at::ScalarType>(tensor["dtype"].get<int>()));
    message[item.key()] = at::empty(tensor["shape"].get<Shape>(), options).requires_grad_(tensor["requires_grad"]);
  }
  return {message, start(pp_.start_receive(payload_of(message), rank))};
}

/// First its length, and then its bytes.
void Links::send_description(const Json& description, int rank) {
  const std::vector<uint8_t> bytes = Json::to_cbor(description);
  for (const Tensor& part : {at::tensor(static_cast<int64_t>(bytes.size())), at::tensor(bytes)})
    start(pp_.start_send({copy_to_device(part, device_)}, rank));
}

Json Links::receive_description(int rank) const {
  const auto receive = [&](int64_t count, at::ScalarType dtype) {
    const Tensor buffer = copy_to_device(at::zeros({count}, dtype), device_);
    pp_.start_receive({buffer}, rank).wait();
    return copy_to_host(buffer);
  };
  const Tensor bytes = receive(receive(1, at::kLong).item<int64_t>(), at::kByte);
  return Json::from_cbor(bytes.const_data_ptr<uint8_t>(), bytes.const_data_ptr<uint8_t>() + bytes.numel());
}

int64_t Links::start(Pending transfer) {
  in_flight_.push_back(std::move(transfer));
  return started_++;
}

// On a GPU all transfers share one stream, so waiting for the earlier ones costs nothing.
void Links::wait_for(int64_t ticket) {
  while (!in_flight_.empty() && started_ - std::ssize(in_flight_) <= ticket) {
    in_flight_.front().wait();
    in_flight_.pop_front();
  }
}

}  // namespace rhea
