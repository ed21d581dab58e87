#pragma once

// Decoders for a bf16 x on a CPU that multiplies pairs. A vector holds twice the columns, as bf16, which every
// code is exactly. `vector` gives one of a step's. A lane's products of a step are summed, then scaled.

#include "cpu/linear/decoders.h"
#include "cpu/simd/pairs.h"

HWY_BEFORE_NAMESPACE();
namespace eaves::cpu::EAVES_TARGET {

/// x is multiplied by this, so that neither it nor a sum of its products with codes is subnormal.
inline constexpr float kPairLift = 0x1p24F;

#ifdef EAVES_FOR_AVX512

template <int Vectors, int64_t StepBytes, int Granules>
struct PairDecoder {
  using C = float;
  static constexpr int kVectors = Vectors;
  static constexpr int64_t kStepBytes = StepBytes;
  static constexpr int kGranules = Granules;
  static constexpr bool kPairs = true;
  static constexpr bool kInterleaved = false;
  static constexpr bool kScalesSums = false;
  static constexpr C kUnit = 1 / kPairLift;

  static constexpr std::uint16_t bits_of(float value) { return std::bit_cast<std::uint32_t>(value) >> 16; }
};

struct Bf16Pairs : PairDecoder<1, kLineBytes, 0> {
  static HWY_INLINE Vec<C> vector(const std::byte* at, StepScales /*step*/, int /*v*/) {
    return detail::load_lanes(Tag<C>(), at, Whole{});
  }
};

/// Blocks are whole steps.
struct E4m3Pairs : PairDecoder<4, 2 * kLineBytes, 1> {
  static HWY_INLINE Vec<C> scale(StepScales step) { return step.of_lanes<false>(step.scales); }

  static HWY_INLINE Vec<C> vector(const std::byte* at, StepScales /*step*/, int v) {
    const Tag<std::uint8_t> d;
    const Tag<std::uint64_t> eights;
    // Interleaving works within 16 bytes, and would otherwise leave the columns out of order.
    alignas(kLineBytes) static constexpr int64_t kPlaces[] = {0, 4, 1, 5, 2, 6, 3, 7};
    const auto bytes = detail::load_lanes(eights, at + v / 2 * kLineBytes, Whole{});
    const auto codes = hn::BitCast(d, hn::TableLookupLanes(bytes, hn::SetTableIndices(eights, kPlaces)));
    const auto low = look_up(kBf16Bytes.data(), codes);
    const auto high = hn::OrAnd(look_up(kBf16Bytes.data() + 128, codes), codes, hn::Set(d, 0x80));
    return hn::BitCast(Tag<C>(),
                       v % 2 == 0 ? hn::InterleaveLower(d, low, high) : hn::InterleaveUpper(d, low, high));
  }

 private:
  /// By the low seven bits. In assembly, like add_product.
  static HWY_INLINE Vec<std::uint8_t> look_up(const std::uint8_t* table, Vec<std::uint8_t> codes) {
    const Tag<std::uint8_t> d;
    asm("vpermi2b %2, %1, %0"
        : "+v"(codes.raw)
        : "v"(hn::Load(d, table).raw), "v"(hn::Load(d, table + 64).raw));
    return codes;
  }

  /// For each magnitude: the low bytes, then the high ones.
  alignas(kLineBytes) static constexpr std::array<std::uint8_t, 256> kBf16Bytes = [] {
    std::array<std::uint8_t, 256> bytes{};
    for (int code = 0; code < 128; ++code) {
      const int normal = code == 127 ? 0x7FFF : (code << 4) + ((127 - FloatFormat<e4m3>::kBias) << 7);
      const int bits = code < 8 ? bits_of(static_cast<float>(code) * 0x1p-9F) : normal;
      bytes[code] = bits & 0xFF;
      bytes[128 + code] = bits >> 8;
    }
    return bytes;
  }();
};

/// Each half of a lane takes the four codes of its two bytes. Blocks are whole steps or, without `Zeros`, whole
/// lanes that divide a step.
template <Code Kind, bool Zeros = false>
struct NibblePairs : PairDecoder<4, kLineBytes, 1> {
  static constexpr bool kInterleaved = true;

  static HWY_INLINE Vec<C> scale(StepScales step) { return step.of_lanes<!Zeros>(step.scales); }

  static HWY_INLINE Vec<C> vector(const std::byte* at, StepScales step, int v) {
    const int zero = Zeros ? static_cast<int>(step.zeros[*step.blocks]) : kMiddleNibble;
    const std::uint16_t* values = Kind == Code::e2m1 ? kE2m1.data() : kIntegers.data() + kMostZero - zero;
    // The lookup reads five bits of an index, so the table is there twice.
    const Tag<std::uint16_t> d;
    const auto sixteen = hn::LoadU(hn::Half<decltype(d)>(), values);
    const auto table = hn::Combine(d, sixteen, sixteen);
    const auto codes = detail::load_lanes(d, at, Whole{});
    const auto nibbles = v == 0 ? codes : hn::ShiftRightSame(codes, 4 * v);
    return Vec<C>{_mm512_castsi512_ps(_mm512_permutexvar_epi16(nibbles.raw, table.raw))};
  }

 private:
  static constexpr int kMostZero = 255;
  static constexpr std::array<std::uint16_t, kMostZero + 16> kIntegers = [] {
    std::array<std::uint16_t, kMostZero + 16> bits{};
    for (int i = 0; i < kMostZero + 16; ++i) bits[i] = bits_of(static_cast<float>(i - kMostZero));
    return bits;
  }();
  static constexpr std::array<std::uint16_t, 16> kE2m1 = [] {
    std::array<std::uint16_t, 16> bits{};
    for (int nibble = 0; nibble < 16; ++nibble) bits[nibble] = bits_of(e2m1_value(nibble));
    return bits;
  }();
};

#endif

}  // namespace eaves::cpu::EAVES_TARGET
HWY_AFTER_NAMESPACE();
