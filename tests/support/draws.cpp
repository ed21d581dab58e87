#include "support/draws.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numbers>
#include <numeric>

#include "support/target.h"

namespace eaves::test {
namespace {

/// A whole 16-byte access in the narrowest type.
constexpr int64_t kRound = 16;

}  // namespace

Draws::Draws(std::uint64_t seed) : state_(seed) {
  const int64_t most = target().traits.max_elements;
  const double size = uniform(0, 1);
  const auto small = static_cast<int64_t>(std::exp2(uniform(3, 14)));
  budget_ = size < 0.04 ? most : size < 0.16 ? most / 8 : std::min(small, most / 8);
  const double style = uniform(0, 1);
  style_ = style < 0.5 ? Style::dense : style < 0.62 ? Style::aligned_rows : Style::wild;
  round_sizes_ = style_ == Style::aligned_rows || chance(style_ == Style::dense ? 0.55 : 0.3);
}

// SplitMix64.
std::uint64_t Draws::next() {
  std::uint64_t bits = state_ += 0x9E3779B97F4A7C15;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
  return bits ^ bits >> 31;
}

int64_t Draws::integer(int64_t low, int64_t high) {
  return low + static_cast<int64_t>(__uint128_t{next()} * static_cast<std::uint64_t>(high - low + 1) >> 64);
}

double Draws::uniform(double low, double high) {
  return low + (high - low) * static_cast<double>(next() >> 11) * 0x1p-53;
}

Shape Draws::permutation(int64_t count) {
  Shape order(count);
  std::iota(order.begin(), order.end(), 0);
  for (int64_t i = count - 1; i > 0; --i) std::swap(order[i], order[integer(0, i)]);
  return order;
}

int64_t Draws::styled(int64_t size, int64_t limit) {
  const auto power = static_cast<int64_t>(std::bit_floor(static_cast<std::uint64_t>(size)));
  if (round_sizes_) return size < kRound || chance(0.4) ? power : size / kRound * kRound;
  return size > 4 && chance(0.25) ? std::min(power + pick({-1, 1}), limit) : size;
}

int64_t Draws::extent(int64_t limit) {
  limit = std::max<int64_t>(limit, 1);
  const double size = std::pow(static_cast<double>(limit) + 1, uniform(0, 1));
  return styled(std::clamp<int64_t>(static_cast<int64_t>(size), 1, limit), limit);
}

int64_t Draws::extent_near(int64_t limit) {
  limit = std::max<int64_t>(limit, 1);
  return styled(integer((limit + 1) / 2, limit), limit);
}

int Draws::rank(int least) {
  if (chance(0.08)) return static_cast<int>(integer(5, kMaxRank));
  return std::max(least, pick({0, 1, 1, 1, 2, 2, 2, 2, 2, 2, 2, 2, 3, 3, 3, 3, 4, 4}));
}

Shape Draws::shape(int rank, int64_t elements) {
  Shape sizes(rank);
  int left = rank;
  for (const int64_t axis : permutation(rank)) {
    const double share = std::pow(static_cast<double>(elements), std::min(1.0, 2.2 / left));
    sizes[axis] = --left == 0 ? extent_near(elements) : extent(std::llround(share));
    elements /= sizes[axis];
  }
  if (rank > 0 && chance(0.02)) sizes[integer(0, rank - 1)] = 0;
  return sizes;
}

Shape Draws::shrunk(Shape shape, bool keep_rank) {
  for (int64_t& size : shape) size = chance(0.35) ? 1 : size;
  if (!keep_rank && chance(0.4)) shape.erase(shape.begin(), shape.begin() + integer(0, std::ssize(shape)));
  return shape;
}

Layout Draws::layout(const Shape& shape, bool may_repeat) {
  Layout layout = Layout::contiguous(shape);
  const auto rank = std::ssize(shape);
  if (style_ == Style::dense || count_of(shape) == 0) return layout;
  const bool wild = style_ == Style::wild;
  layout.origin = wild && chance(0.6) ? integer(1, kRound - 1) : 0;
  if (rank == 0 || chance(0.25)) return layout;

  const int64_t shuffled = !chance(0.35) ? 0 : chance(wild ? 0.8 : 0.3) ? rank : rank - 1;
  Shape order = permutation(shuffled);
  for (int64_t axis = shuffled; axis < rank; ++axis) order.push_back(axis);
  const int64_t padded = chance(0.6) ? rank - 1 : integer(0, rank - 1);
  int64_t stride = wild && chance(0.2) ? integer(2, 3) : 1;
  for (int64_t place = rank - 1; place >= 0; --place) {
    const int64_t axis = order[place];
    const double oddness = wild || place < rank - 1 ? 0.3 / static_cast<double>(rank + 1) : 0;
    if (may_repeat && chance(oddness)) {
      layout.strides[axis] = 0;
      continue;
    }
    const bool reversed = chance(wild ? 1.5 * oddness : oddness);
    layout.strides[axis] = reversed ? -stride : stride;
    if (reversed) layout.origin += (shape[axis] - 1) * stride;
    stride *= shape[axis];
    if (place == padded && chance(0.6)) stride += wild || stride < kRound ? integer(1, 5) : kRound;
  }
  return layout;
}

void Draws::fill_bits(const Array& array) {
  const std::size_t bytes = array.size() * size_of(array.type());
  Bytes bits(bytes + sizeof(std::uint64_t));
  for (std::size_t at = 0; at < bytes; at += sizeof(std::uint64_t)) {
    const std::uint64_t word = next();
    std::memcpy(&bits[at], &word, sizeof(word));
  }
  bits.resize(bytes);
  array.assign_bits(bits);
}

void Draws::fill_from(const Array& array, const Values& choices) {
  const int width = size_of(array.type());
  std::vector<std::uint64_t> encoded(choices.size());
  for (std::size_t i = 0; i < choices.size(); ++i) {
    encode(array.type(), choices[i], reinterpret_cast<std::byte*>(&encoded[i]));
  }
  // Each element is written as a whole word, whose excess the next one overwrites.
  const std::size_t bytes = array.size() * width;
  Bytes bits(bytes + sizeof(std::uint64_t));
  for (std::size_t at = 0; at < bytes; at += width) {
    std::memcpy(&bits[at], &encoded[integer(0, std::ssize(encoded) - 1)], sizeof(std::uint64_t));
  }
  bits.resize(bytes);
  array.assign_bits(bits);
}

void Draws::fill_normal(const Array& array, double deviation, double mean) {
  Values choices(std::min<int64_t>(4 * array.size(), 1024));
  for (double& choice : choices) {
    const double radius = std::sqrt(-2 * std::log(1 - uniform(0, 1)));
    choice = mean + deviation * radius * std::cos(uniform(0, std::numbers::pi));
  }
  fill_from(array, choices);
}

Array Draws::some_line(const Array& array, int axis) {
  Array line = array.axis_last(axis);
  while (line.rank() > 1) line = line.select(0, integer(0, line.size(0) - 1));
  return line;
}

Array Draws::some_stretch(const Array& line) {
  const int64_t count = chance(0.5) ? extent(line.size()) : line.size() + 1 - extent(line.size());
  const int64_t spare = line.size() - count;
  return line.slice(0, pick({int64_t{0}, spare, integer(0, spare)}), count);
}

}  // namespace eaves::test
