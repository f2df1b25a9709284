// Arithmetic on sizes.
#pragma once

#include <cstddef>
#include <cstdint>

namespace oakum {

inline constexpr std::size_t kKiB = std::size_t{1} << 10;
inline constexpr std::size_t kMiB = std::size_t{1} << 20;
inline constexpr std::size_t kGiB = std::size_t{1} << 30;
inline constexpr std::size_t kUnlimited = SIZE_MAX;

constexpr std::size_t round_down(std::size_t size, std::size_t step) { return size / step * step; }
constexpr std::size_t round_up(std::size_t size, std::size_t step) {
  return round_down(size + step - 1, step);
}

// How far `a` is above `b`, or 0.
constexpr std::size_t excess(std::size_t a, std::size_t b) { return a > b ? a - b : 0; }

}  // namespace oakum
