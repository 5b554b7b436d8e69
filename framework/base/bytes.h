// Little-endian numbers in byte strings.
#pragma once

#include <bit>
#include <cstring>

#include "rhea/framework/base/error.h"

namespace rhea {

static_assert(std::endian::native == std::endian::little);

template <class T>
T read_at(std::string_view bytes, size_t offset) {
  if (offset > bytes.size() || bytes.size() - offset < sizeof(T)) throw InputError("it is cut short inside its header");
  T value;
  std::memcpy(&value, &bytes[offset], sizeof(T));
  return value;
}

template <class T>
std::string to_bytes(T number) {
  return {reinterpret_cast<const char*>(&number), sizeof(T)};
}

}  // namespace rhea
