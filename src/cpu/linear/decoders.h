#pragma once

// A decoder turns one step along a row of a weight into kVectors vectors of the compute type.
// If it is kInterleaved, lane l of vector v is column l * kVectors + v, which saves shuffles: x is put in that
// order instead. `decode` calls emit(v, vector). It applies the scales too, unless kScalesSums: then each
// block's sum is scaled instead, which saves a multiplication for every vector.

#include "core/codes.h"
#include "cpu/simd/simd.h"

HWY_BEFORE_NAMESPACE();
namespace eaves::cpu::EAVES_TARGET {

/// Where a step finds its scales.
struct StepScales {
  /// Those of its row.
  const float* scales;
  const float* zeros;
  /// The block of each of the decoder's granules, from the step's first on.
  const std::int32_t* blocks;
  /// For blocks narrower than a step: how many blocks each lane lies past the first.
  const std::int32_t* lane_blocks;

  /// Each lane's scale or zero.
  template <bool Narrow>
  [[nodiscard]] HWY_INLINE Vec<float> of_lanes(const float* per_block) const {
    if constexpr (!Narrow) return splat(per_block[*blocks]);
    const auto offsets = hn::IndicesFromVec(Tag<float>(), hn::LoadU(Tag<std::int32_t>(), lane_blocks));
    return hn::TableLookupLanes(load<float>(per_block + *blocks), offsets);
  }
};

/// What the decoders here have in common. Those of pair_decoders.h differ.
template <class Compute>
struct SingleDecoder {
  using C = Compute;
  static constexpr bool kPairs = false;
  /// What the results must be multiplied by.
  static constexpr C kUnit = 1;
};

template <class T>
struct Floats : SingleDecoder<Compute<T>> {
  using C = Compute<T>;
  static constexpr int kVectors = kLanes<std::uint8_t> < kLineBytes || sizeof(T) == 2 ? 2 : 1;
  static constexpr int64_t kStepBytes = kVectors * kLanes<C> * kBytes<T>;
  static constexpr int kGranules = 0;
  static constexpr bool kScalesSums = false;
  static constexpr bool kInterleaved = std::is_same_v<T, bf16>;

  template <class Emit>
  static HWY_INLINE void decode(const std::byte* at, StepScales /*scales*/, const Emit& emit) {
    const auto* values = reinterpret_cast<const T*>(at);
    if constexpr (kVectors == 1) return emit(0, load<C>(values));
    const auto [first, second] = load_unordered<C>(values);
    emit(0, first);
    emit(1, second);
  }
};

/// e4m3 or int8. Blocks are whole steps or, if `Narrow`, whole vectors.
template <Code Kind, bool Narrow>
struct ByteCodes : SingleDecoder<float> {
  static constexpr C kUnit = Kind == Code::e4m3 ? 256 : 1;
  static constexpr int kVectors = Narrow ? 2 : kLineBytes / kLanes<C>;
  static constexpr int64_t kStepBytes = kVectors * kLanes<C>;
  static constexpr int kGranules = Narrow ? kVectors : 1;
  static constexpr bool kInterleaved = false;
  static constexpr bool kScalesSums = !Narrow;

  template <class Emit>
  static HWY_INLINE void decode(const std::byte* at, StepScales step, const Emit& emit) {
    const auto scaled = [&](int v, Vec<C> codes) {
      emit(v, Narrow ? hn::Mul(codes, splat(step.scales[step.blocks[v]])) : codes);
    };
#if HWY_TARGET == HWY_AVX2
    if constexpr (Kind == Code::e4m3 && !Narrow) {
      // With no three-way logic, NaN is marked while the codes are bytes: 10% quicker on a Zen 3.
      const Tag<std::int8_t> d;
      const Tag<std::uint16_t> pairs;
      const hn::Half<decltype(pairs)> half;
      HWY_UNROLL(2)
      for (int v = 0; v < kVectors; v += 4, at += 4 * kLanes<C>) {
        const auto bytes = detail::load_lanes(d, at, Whole{});
        const auto sizes = hn::And(bytes, hn::Set(d, 0x7F));
        const auto marked = hn::Or(sizes, hn::VecFromMask(d, hn::Eq(sizes, hn::Set(d, 0x7F))));
        const auto signs = hn::BroadcastSignBit(bytes);
        const auto low = hn::ShiftLeft<7>(hn::BitCast(pairs, hn::InterleaveLower(d, marked, signs)));
        const auto high = hn::ShiftLeft<7>(hn::BitCast(pairs, hn::InterleaveUpper(d, marked, signs)));
        emit(v, detail::from_f16(Tag<C>(), hn::LowerHalf(half, low)));
        emit(v + 1, detail::from_f16(Tag<C>(), hn::LowerHalf(half, high)));
        emit(v + 2, detail::from_f16(Tag<C>(), hn::UpperHalf(half, low)));
        emit(v + 3, detail::from_f16(Tag<C>(), hn::UpperHalf(half, high)));
      }
      return;
    }
#endif
    HWY_UNROLL(8)
    for (int v = 0; v < kVectors; v += 2, at += 2 * kLanes<C>) {
      if constexpr (Kind == Code::int8) {
        scaled(v, load<C>(reinterpret_cast<const std::int8_t*>(at)));
        scaled(v + 1, load<C>(reinterpret_cast<const std::int8_t*>(at) + kLanes<C>));
      } else {
        // As in detail::load_as, but for two vectors at once.
        const Tag<std::int16_t> d;
        const auto bytes = detail::load_lanes(hn::Rebind<std::int8_t, decltype(d)>(), at, Whole{});
        const auto shifted = hn::ShiftLeft<7>(hn::PromoteTo(d, bytes));
        const auto carried = hn::And(hn::Add(shifted, hn::Set(d, 0x80)), hn::Set(d, 0x4000));
        const auto halves = hn::BitCast(Tag<std::uint16_t>(), hn::Xor(shifted, carried));
        const hn::Half<Tag<std::uint16_t>> half;
        scaled(v, detail::from_f16(Tag<C>(), hn::LowerHalf(half, halves)));
        scaled(v + 1, detail::from_f16(Tag<C>(), hn::UpperHalf(half, halves)));
      }
    }
  }
};

/// A lane takes the eight codes of one word. Blocks are whole steps or, if `Narrow`, whole lanes that divide
/// a step.
template <Code Kind, bool Narrow, bool Zeros>
struct NibbleCodes : SingleDecoder<float> {
  static constexpr int kVectors = 8;
  static constexpr int64_t kStepBytes = kLanes<std::uint8_t>;
  static constexpr int kGranules = 1;
  static constexpr bool kInterleaved = true;
  /// AVX-512 scales its table instead.
  static constexpr bool kScalesSums = !Narrow && kLanes<C> < 16;

  static constexpr float value_of(int nibble) {
    return Kind == Code::e2m1 ? e2m1_value(nibble) : static_cast<float>(nibble - (Zeros ? 0 : kMiddleNibble));
  }

  template <class Emit>
  static HWY_INLINE void decode(const std::byte* at, StepScales step, const Emit& emit) {
    const Vec<C> scale = kScalesSums ? splat(1.0F) : step.of_lanes<Narrow>(step.scales);
    const Vec<C> zero = Zeros ? step.of_lanes<Narrow>(step.zeros) : scale;
    const auto scaled = [&](Vec<C> codes) {
      const Vec<C> centred = Zeros ? hn::Sub(codes, zero) : codes;
      return kScalesSums ? centred : hn::Mul(centred, scale);
    };
    const Tag<std::uint32_t> words;
    const auto bytes = detail::load_lanes(Tag<std::uint8_t>(), at, Whole{});
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
    // One vector holds all sixteen values, and its lookup reads only four bits of an index.
    const Vec<C> table = Narrow ? load<C>(kValues.data()) : scaled(load<C>(kValues.data()));
    auto codes = hn::BitCast(words, bytes);
    HWY_UNROLL(8)
    for (int v = 0; v < kVectors; ++v) {
      const Vec<C> values{_mm512_maskz_permutexvar_ps(0xFFFF, codes.raw, table.raw)};
      emit(v, Narrow ? scaled(values) : values);
      codes = hn::ShiftRight<4>(codes);
    }
#else
    // Two lookups give the bytes of a bf16. The bytes are first placed so that interleaving keeps each in its
    // lane.
    const Tag<std::uint8_t> d;
    const auto placed = hn::TableLookupBytes(
        bytes, hn::Dup128VecFromValues(d, 0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
    const auto look_up = [&](Vec<std::uint8_t> codes) {
      const auto low = hn::TableLookupBytes(hn::LoadDup128(d, kBf16Bytes.data()), codes);
      const auto high = hn::TableLookupBytes(hn::LoadDup128(d, kBf16Bytes.data() + 16), codes);
      return std::array{hn::BitCast(words, hn::InterleaveLower(d, low, high)),
                        hn::BitCast(words, hn::InterleaveUpper(d, low, high))};
    };
    const std::array pairs{look_up(hn::And(placed, hn::Set(d, 15))), look_up(hn::ShiftRight<4>(placed))};
    HWY_UNROLL(8)
    for (int v = 0; v < kVectors; ++v) {
      const auto pair = pairs[v % 2][v / 4];
      const auto bits = v % 4 < 2 ? hn::ShiftLeft<16>(pair) : hn::And(pair, hn::Set(words, 0xFFFF0000));
      emit(v, scaled(hn::BitCast(Tag<C>(), bits)));
    }
#endif
  }

 private:
  static constexpr std::array<float, 16> kValues = [] {
    std::array<float, 16> values{};
    for (int nibble = 0; nibble < 16; ++nibble) values[nibble] = value_of(nibble);
    return values;
  }();
  /// The low bytes, then the high ones.
  static constexpr std::array<std::uint8_t, 32> kBf16Bytes = [] {
    std::array<std::uint8_t, 32> bytes{};
    for (int i = 0; i < 32; ++i)
      bytes[i] = std::bit_cast<std::uint32_t>(value_of(i % 16)) >> (i < 16 ? 16 : 24);
    return bytes;
  }();
};

}  // namespace eaves::cpu::EAVES_TARGET
HWY_AFTER_NAMESPACE();
