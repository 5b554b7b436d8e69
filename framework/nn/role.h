#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace rhea {

/// What a parameter is for. Optimizers choose their rule by it.
enum class Role : uint8_t { kEmbedding, kHead, kMatrix, kExpert, kRouter, kVector };

constexpr std::array<std::string_view, 6> kRoleNames{"embedding", "head", "matrix", "expert", "router", "vector"};

constexpr std::string_view name_of(Role role) { return kRoleNames.at(static_cast<size_t>(role)); }

}  // namespace rhea
