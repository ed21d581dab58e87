#pragma once

// Vectors of the compute type, and their loads and stores from and to every float type.
// The conversions agree bit for bit with core/floats.h.

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "core/floats.h"
#include "cpu/simd/target.h"
#include "cpu/walk.h"

HWY_BEFORE_NAMESPACE();
namespace eaves::cpu::EAVES_TARGET {

namespace hn = hwy::HWY_NAMESPACE;

template <class C>
using Tag = hn::ScalableTag<C>;
template <class C>
using Vec = hn::Vec<Tag<C>>;
template <class C>
inline constexpr int64_t kLanes = hn::MaxLanes(Tag<C>());
template <class C>
inline constexpr C kInfinity = std::numeric_limits<C>::infinity();
template <class C>
inline constexpr C kNan = std::numeric_limits<C>::quiet_NaN();

/// How far ahead of a stream to prefetch. On Skylake-SP, ordinary stores behind a prefetch copy a fifth
/// faster than streaming stores. On an AMD EPYC (Zen 5), half this distance made reading a tenth slower.
inline constexpr int64_t kPrefetchBytes = 4096;
/// Arrays below this size are taken to be in cache, where prefetches only take the place of loads.
inline constexpr int64_t kCachedBytes = 32 << 10;

/// Without the empty assembly, GCC takes a function that only prefetches to have no effect, and drops its
/// calls.
template <int Locality = 3>
HWY_API void prefetch(const void* address, int64_t bytes_ahead = kPrefetchBytes) {
  __builtin_prefetch(static_cast<const std::byte*>(address) + bytes_ahead, 0, Locality);
  asm volatile("");
}

HWY_API void prefetch_to_l2(const void* address) { prefetch<2>(address, 0); }

template <class C>
HWY_API Vec<C> splat(C value) {
  return hn::Set(Tag<C>(), value);
}

/// The lanes that a load or store touches: all, or the first `count`. The others load as zero.
struct Whole {};
struct Part {
  std::size_t count;
};

/// The elements before the first whole vector of C that lies in one cache line.
template <class C, class T>
HWY_API int64_t lanes_to_boundary(const T* address) {
  return static_cast<int64_t>(-std::bit_cast<std::uintptr_t>(address) / sizeof(T) % kLanes<C>);
}

/// Calls body(index, lanes) for each vector of `count` elements.
template <class C, class Body>
HWY_API void for_each_vector(int64_t count, const Body& body) {
  int64_t index = 0;
  for (; index + kLanes<C> <= count; index += kLanes<C>) body(index, Whole{});
  if (index < count) body(index, Part{static_cast<std::size_t>(count - index)});
}

namespace detail {

// Highway's emulation of f16 turns infinity into 65536.
inline constexpr bool kHardwareF16 = (HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2) || HWY_TARGET_IS_NEON;

template <class D>
HWY_API hn::Vec<D> load_lanes(D d, const void* from, Whole /*lanes*/) {
  return hn::LoadU(d, static_cast<const hn::TFromD<D>*>(from));
}

template <class D>
HWY_API void store_lanes(hn::Vec<D> value, D d, void* to, Whole /*lanes*/) {
  hn::StoreU(value, d, static_cast<hn::TFromD<D>*>(to));
}

// Without masked moves, a partial access is a tree of branches, too large to repeat at every use.
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
#define EAVES_PARTIAL_ACCESS HWY_API
#else
#define EAVES_PARTIAL_ACCESS static HWY_NOINLINE
#endif

template <class D>
EAVES_PARTIAL_ACCESS hn::Vec<D> load_lanes(D d, const void* from, Part lanes) {
  return hn::LoadN(d, static_cast<const hn::TFromD<D>*>(from), lanes.count);
}

template <class D>
EAVES_PARTIAL_ACCESS void store_lanes(hn::Vec<D> value, D d, void* to, Part lanes) {
  hn::StoreN(value, d, static_cast<hn::TFromD<D>*>(to), lanes.count);
}

template <class D>
HWY_API hn::Vec<D> from_f16(D d, hn::Vec<hn::Rebind<std::uint16_t, D>> bits) {
  if constexpr (kHardwareF16) {
    return hn::PromoteTo(d, hn::BitCast(hn::Rebind<hwy::float16_t, D>(), bits));
  } else {
    const hn::RebindToSigned<D> di;
    const auto raw = hn::ShiftLeft<16>(hn::PromoteTo(di, bits));
    const auto magnitude = hn::And(raw, hn::Set(di, 0x7FFF0000));
    const auto rebias = hn::Set(di, (127 - 15) << 23);
    const auto normal = hn::Add(hn::ShiftRight<3>(magnitude), rebias);
    const auto widened =
        hn::BitCast(d, hn::Add(normal, hn::IfThenElseZero(hn::Gt(magnitude, hn::Set(di, 0x7BFF0000)), rebias)));
    // A subnormal was given a leading one at half its scale, and so comes out smaller once that is undone.
    const auto subnormal = hn::Sub(hn::Add(widened, widened), hn::Set(d, 0x1p-14F));
    const auto value = hn::IfThenElse(hn::Lt(subnormal, widened), subnormal, widened);
    return hn::Or(value, hn::BitCast(d, hn::Xor(raw, magnitude)));
  }
}

/// The bits of the nearest T, for the formats whose exponent is narrower than f32's.
template <class T, class D>
HWY_API hn::Vec<hn::RebindToSigned<D>> round_bits(D d, hn::Vec<D> value) {
  using Format = FloatFormat<T>;
  constexpr int kDropped = 23 - Format::kMantissa;
  constexpr int kLeastNormal = (128 - Format::kBias) << 23;
  constexpr int kCeiling = (static_cast<int>(Format::kOverflow) << kDropped) + kLeastNormal - (1 << 23);
  const hn::RebindToSigned<D> di;
  const auto magnitude = hn::Min(hn::Abs(value), hn::BitCast(d, hn::Set(di, kCeiling)));
  const auto power =
      hn::Max(hn::And(magnitude, hn::Set(d, kInfinity<float>)), hn::BitCast(d, hn::Set(di, kLeastNormal)));
  // Adding a number whose last place is T's makes the hardware round, and leaves T's significand below.
  const auto rounder = hn::Add(hn::BitCast(di, power), hn::Set(di, kDropped << 23));
  const auto significand = hn::Sub(hn::BitCast(di, hn::Add(magnitude, hn::BitCast(d, rounder))), rounder);
  const auto exponent = hn::ShiftRight<kDropped>(hn::Sub(hn::BitCast(di, power), hn::Set(di, kLeastNormal)));
  const auto sign = hn::ShiftRight<32 - Format::kBits>(hn::BitCast(di, value));
  const auto bits =
      hn::OrAnd(hn::Add(significand, exponent), sign, hn::Set(di, -static_cast<int>(Format::kSign)));
  return hn::IfThenElse(hn::RebindMask(di, hn::IsNaN(value)), hn::Set(di, Format::kNan), bits);
}

/// The bits of the nearest bf16, in the high half of each lane. Not for NaN.
template <class V>
HWY_API auto round_to_high_half(V value) {
  const hn::RebindToSigned<hn::DFromV<V>> di;
  const auto bits = hn::BitCast(di, value);
  const auto below = hn::Add(bits, hn::Set(di, 0x7FFF));
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
  return hn::MaskedAddOr(below, hn::TestBit(bits, hn::Set(di, 0x10000)), bits, hn::Set(di, 0x8000));
#else
  return hn::Add(below, hn::And(hn::ShiftRight<16>(bits), hn::Set(di, 1)));
#endif
}

/// The same, sign-extended.
template <class V>
HWY_API auto round_to_bf16(V value) {
  return hn::ShiftRight<16>(round_to_high_half(value));
}

/// Rounds f64 to odd at 13 bits. That is exact in f32 wherever a narrower type is not zero, so only the
/// rounding to that type counts.
template <class V>
HWY_API V round_to_odd(V value) {
  const hn::RebindToUnsigned<hn::DFromV<V>> du;
  const auto low = hn::Set(du, (1ULL << 40) - 1);
  const auto bits = hn::BitCast(du, value);
  return hn::BitCast(hn::DFromV<V>(), hn::AndNot(low, hn::Or(bits, hn::Add(hn::And(bits, low), low))));
}

template <class D, class T, class Lanes>
HWY_API hn::Vec<D> load_as(D d, const T* from, Lanes lanes) {
  const hn::Rebind<std::uint16_t, D> d16;
  if constexpr (std::is_same_v<T, hn::TFromD<D>>) {
    return load_lanes(d, from, lanes);
  } else if constexpr (std::is_same_v<hn::TFromD<D>, double>) {
    return hn::PromoteTo(d, load_as(hn::Rebind<float, D>(), from, lanes));
  } else if constexpr (std::is_integral_v<T>) {
    return hn::ConvertTo(d,
                         hn::PromoteTo(hn::RebindToSigned<D>(), load_lanes(hn::Rebind<T, D>(), from, lanes)));
  } else if constexpr (std::is_same_v<T, bf16>) {
    return hn::BitCast(
        d, hn::ShiftLeft<16>(hn::PromoteTo(hn::RebindToUnsigned<D>(), load_lanes(d16, from, lanes))));
  } else if constexpr (std::is_same_v<T, f16>) {
    return from_f16(d, load_lanes(d16, from, lanes));
  } else {
    const auto bytes = load_lanes(hn::Rebind<std::int8_t, D>(), from, lanes);
    const auto extended = hn::BitCast(d16, hn::PromoteTo(hn::Rebind<std::int16_t, D>(), bytes));
    if constexpr (std::is_same_v<T, e5m2>) return from_f16(d, hn::ShiftLeft<8>(extended));
    // This is the f16 of value / 256, but for bit 14, a copy of the sign. It must be set only for NaN,
    // whose magnitude alone carries into it.
    const auto shifted = hn::ShiftLeft<7>(extended);
    const auto carried = hn::And(hn::Add(shifted, hn::Set(d16, 0x80)), hn::Set(d16, 0x4000));
    return hn::Mul(from_f16(d, hn::Xor(shifted, carried)), hn::Set(d, 256));
  }
}

template <class D, class T, class Lanes>
HWY_API void store_as(hn::Vec<D> value, D d, T* to, Lanes lanes) {
  const hn::RebindToSigned<D> di;
  if constexpr (std::is_same_v<T, hn::TFromD<D>>) {
    store_lanes(value, d, to, lanes);
  } else if constexpr (std::is_same_v<hn::TFromD<D>, double>) {
    if constexpr (!std::is_same_v<T, float>) value = round_to_odd(value);
    const hn::Rebind<float, D> df;
    store_as(hn::DemoteTo(df, value), df, to, lanes);
  } else if constexpr (std::is_same_v<T, bf16>) {
    const auto kept =
        hn::IfThenElse(hn::RebindMask(di, hn::IsNaN(value)), hn::Set(di, 0x7FFF), round_to_bf16(value));
    const hn::Rebind<std::int16_t, D> narrow;
    store_lanes(hn::DemoteTo(narrow, kept), narrow, to, lanes);
  } else if constexpr (std::is_same_v<T, f16> && kHardwareF16) {
    const auto tidy = hn::IfThenElse(hn::IsNaN(value), hn::BitCast(d, hn::Set(di, 0x7FFFFFFF)), value);
    const hn::Rebind<std::uint16_t, D> narrow;
    store_lanes(hn::BitCast(narrow, hn::DemoteTo(hn::Rebind<hwy::float16_t, D>(), tidy)), narrow, to, lanes);
  } else {
    const hn::Rebind<hwy::SignedFromSize<sizeof(T)>, D> narrow;
    store_lanes(hn::DemoteTo(narrow, round_bits<T>(d, value)), narrow, to, lanes);
  }
}

}  // namespace detail

/// Widens exactly. C is at least as wide as T.
template <class C, class T, class Lanes = Whole>
HWY_API Vec<C> load(const T* from, Lanes lanes = {}) {
  return detail::load_as(Tag<C>(), from, lanes);
}

/// Rounds once, to nearest even.
template <class V, class T, class Lanes = Whole>
HWY_API void store(V value, T* to, Lanes lanes = {}) {
  detail::store_as(value, hn::DFromV<V>(), to, lanes);
}

/// Stores neighbours, which for bf16 share their packing and their test for NaN.
template <class V, class T>
HWY_API void store_pair(V first, V second, T* to) {
  using C = hn::TFromV<V>;
  if constexpr (std::is_same_v<T, bf16> && std::is_same_v<C, float>) {
    if (HWY_LIKELY(hn::AllFalse(Tag<C>(), hn::IsEitherNaN(first, second)))) {
      const Tag<std::int16_t> d;
      const auto packed = hn::OrderedDemote2To(d, detail::round_to_bf16(first), detail::round_to_bf16(second));
      detail::store_lanes(packed, d, to, Whole{});
      return;
    }
  }
  store(first, to);
  store(second, to + kLanes<C>);
}

/// Two vectors' worth of neighbours, for work that does not mind their order. bf16 comes as the even elements
/// and the odd ones, which takes no shuffle.
template <class C, class T>
HWY_API std::array<Vec<C>, 2> load_unordered(const T* from) {
  if constexpr (std::is_same_v<T, bf16> && std::is_same_v<C, float>) {
    const Tag<std::uint32_t> d;
    const auto words = hn::BitCast(d, detail::load_lanes(Tag<std::uint16_t>(), from, Whole{}));
    return {hn::BitCast(Tag<C>(), hn::ShiftLeft<16>(words)),
            hn::BitCast(Tag<C>(), hn::And(words, hn::Set(d, 0xFFFF0000)))};
  } else {
    return {load<C>(from), load<C>(from + kLanes<C>)};
  }
}

/// Undoes load_unordered of the same type.
template <class V, class T>
HWY_API void store_unordered(V first, V second, T* to) {
  using C = hn::TFromV<V>;
  if constexpr (std::is_same_v<T, bf16> && std::is_same_v<C, float>) {
    if (HWY_UNLIKELY(!hn::AllFalse(Tag<C>(), hn::IsEitherNaN(first, second)))) {
      const V nan = hn::BitCast(Tag<C>(), splat<std::uint32_t>(0x7FFF0000));
      first = hn::IfThenElse(hn::IsNaN(first), nan, first);
      second = hn::IfThenElse(hn::IsNaN(second), nan, second);
    }
    const Tag<std::uint16_t> d;
    const auto odd = hn::BitCast(d, detail::round_to_high_half(second));
    detail::store_lanes(hn::OddEven(odd, hn::BitCast(d, detail::round_to_bf16(first))), d, to, Whole{});
  } else {
    store_pair(first, second, to);
  }
}

/// Fills whole vectors.
template <class C>
void fill(C* to, int64_t count, C value) {
  for (int64_t i = 0; i < count; i += kLanes<C>) store(splat(value), to + i);
}

/// to += from, in whole vectors.
template <class C>
void add_to(C* to, const C* from, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes<C>) store(hn::Add(load<C>(to + i), load<C>(from + i)), to + i);
}

/// to += factor * from, in whole vectors.
template <class C>
void add_scaled(C* to, C factor, const C* from, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes<C>)
    store(hn::MulAdd(splat(factor), load<C>(from + i), load<C>(to + i)), to + i);
}

/// values *= factor, in whole vectors.
template <class C>
void scale_by(C* values, C factor, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes<C>) store(hn::Mul(load<C>(values + i), splat(factor)), values + i);
}

}  // namespace eaves::cpu::EAVES_TARGET
HWY_AFTER_NAMESPACE();
