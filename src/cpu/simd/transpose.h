#pragma once

// Transposition in registers. Shuffles within 16-byte blocks are the cheap ones on every instruction
// set, so each block of a vector holds a square of its own, and loads or stores sort the blocks out.

#include "cpu/simd/simd.h"

HWY_BEFORE_NAMESPACE();
namespace eaves::cpu::EAVES_TARGET {

/// The side of a square of unsigned lanes U.
template <class U>
inline constexpr int kSquare = 16 / sizeof(U);

template <class U>
HWY_API void transpose_squares(Vec<U> (&rows)[kSquare<U>]) {
  constexpr int kSide = kSquare<U>;
  constexpr int kRounds = std::countr_zero(unsigned{kSide});
  HWY_UNROLL(4)
  for (int round = 0; round < kRounds; ++round) {
    Vec<U> next[kSide];
    HWY_UNROLL(8)
    for (int64_t i = 0; i < kSide / 2; ++i) {
      next[2 * i] = hn::InterleaveLower(Tag<U>(), rows[i], rows[i + kSide / 2]);
      next[2 * i + 1] = hn::InterleaveUpper(Tag<U>(), rows[i], rows[i + kSide / 2]);
    }
    HWY_UNROLL(16)
    for (int i = 0; i < kSide; ++i) rows[i] = next[i];
  }
}

/// A vector whose block b comes from address(first + b * kSquare).
template <class D, class Address>
HWY_API hn::Vec<D> load_blocks(D d, int first, const Address& address) {
  if constexpr (hn::MaxLanes(D()) == kSquare<hn::TFromD<D>>) {
    return detail::load_lanes(d, address(first), Whole{});
  } else {
    const hn::Half<D> half;
    const int upper = first + static_cast<int>(hn::MaxLanes(half));
    return hn::Combine(d, load_blocks(half, upper, address), load_blocks(half, first, address));
  }
}

/// Reads 16 bytes from each of kLanes<U> rows, at from(row), and writes the first `Columns` columns as
/// whole vectors, at to(column).
template <class U, int Columns = kSquare<U>, class From, class To>
HWY_API void transpose_tall(const From& from, const To& to) {
  Vec<U> rows[kSquare<U>];
  HWY_UNROLL(16)
  for (int i = 0; i < kSquare<U>; ++i) rows[i] = load_blocks(Tag<U>(), i, from);
  transpose_squares<U>(rows);
  HWY_UNROLL(16)
  for (int i = 0; i < Columns; ++i) detail::store_lanes(rows[i], Tag<U>(), to(i), Whole{});
}

namespace detail {

/// Stores the blocks of a square's rows 16 bytes at a time, in order of address.
template <class D, std::size_t Side>
HWY_API void store_blocks(D /*d*/, const hn::Vec<D> (&rows)[Side], std::byte* to, int64_t pitch) {
  if constexpr (hn::MaxLanes(D()) == Side) {
    HWY_UNROLL(16)
    for (std::size_t i = 0; i < Side; ++i, to += pitch) store_lanes(rows[i], D(), to, Whole{});
  } else {
    const hn::Half<D> half;
    hn::Vec<hn::Half<D>> halves[Side];
    HWY_UNROLL(16)
    for (std::size_t i = 0; i < Side; ++i) halves[i] = hn::LowerHalf(half, rows[i]);
    store_blocks(half, halves, to, pitch);
    HWY_UNROLL(16)
    for (std::size_t i = 0; i < Side; ++i) halves[i] = hn::UpperHalf(half, rows[i]);
    store_blocks(half, halves, to + static_cast<int64_t>(hn::MaxLanes(half)) * pitch, pitch);
  }
}

}  // namespace detail

/// Reads a whole vector from each of kSquare<U> rows, at from(row), and writes the columns in turn,
/// `pitch` bytes apart. Inlined into a loop, it would have GCC keep and spill a pointer per store.
template <class U, class From>
HWY_NOINLINE HWY_FLATTEN void transpose_flat(const From from, std::byte* to, int64_t pitch) {
  Vec<U> rows[kSquare<U>];
  HWY_UNROLL(16)
  for (int i = 0; i < kSquare<U>; ++i) rows[i] = detail::load_lanes(Tag<U>(), from(i), Whole{});
  transpose_squares<U>(rows);
  detail::store_blocks(Tag<U>(), rows, to, pitch);
}

/// Reads `Count` vectors of interleaved channels, and writes a vector of each, `pitch` bytes apart.
template <class U, int Count>
HWY_API void deinterleave(const void* from, std::byte* to, int64_t pitch) {
  const auto* lanes = static_cast<const U*>(from);
  Vec<U> v[Count];
  if constexpr (Count == 2) hn::LoadInterleaved2(Tag<U>(), lanes, v[0], v[1]);
  if constexpr (Count == 3) hn::LoadInterleaved3(Tag<U>(), lanes, v[0], v[1], v[2]);
  if constexpr (Count == 4) hn::LoadInterleaved4(Tag<U>(), lanes, v[0], v[1], v[2], v[3]);
  HWY_UNROLL(4)
  for (int i = 0; i < Count; ++i) detail::store_lanes(v[i], Tag<U>(), to + i * pitch, Whole{});
}

/// Reads a vector at from(channel) for each of `Count` channels, and writes them interleaved.
template <class U, int Count, class From>
HWY_API void interleave(const From& from, void* to) {
  auto* lanes = static_cast<U*>(to);
  const auto v = [&](int i) { return detail::load_lanes(Tag<U>(), from(i), Whole{}); };
  if constexpr (Count == 2) hn::StoreInterleaved2(v(0), v(1), Tag<U>(), lanes);
  if constexpr (Count == 3) hn::StoreInterleaved3(v(0), v(1), v(2), Tag<U>(), lanes);
  if constexpr (Count == 4) hn::StoreInterleaved4(v(0), v(1), v(2), v(3), Tag<U>(), lanes);
}

/// Calls body(std::type_identity<U>{}) with the unsigned type of 1, 2, 4 or 8 bytes.
template <class Body>
void with_width(int64_t width, const Body& body) {
  if (width == 1) return body(std::type_identity<std::uint8_t>{});
  if (width == 2) return body(std::type_identity<std::uint16_t>{});
  if (width == 4) return body(std::type_identity<std::uint32_t>{});
  return body(std::type_identity<std::uint64_t>{});
}

}  // namespace eaves::cpu::EAVES_TARGET
HWY_AFTER_NAMESPACE();
