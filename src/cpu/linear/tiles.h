#pragma once

// The inner loops of linear: kGroup rows of a weight times a few rows of x.
//
// Whichever of them computes a result, a lane takes the same terms in the same order, and adds them to its
// total after every span of columns. So a row of x has the same bits in any batch.

#include <cstring>
#include <optional>

#include "cpu/engine/short_products.h"
#include "cpu/linear/pair_decoders.h"
#include "problem/linear.h"

HWY_BEFORE_NAMESPACE();
namespace eaves::cpu::EAVES_TARGET {

template <class C>
inline constexpr int64_t kChunk = 2048 / kBytes<C>;
/// The most rows of x that share a load of the weight.
inline constexpr int kWidestSet = HWY_TARGET == HWY_AVX2 ? 3 : HWY_REGISTERS / 8;

struct WeightTile {
  /// Each row from its column 0. Rows that do not exist repeat the last.
  const std::byte* values[kGroup];
  const float* scales[kGroup];
  const float* zeros[kGroup];
  const std::int32_t* blocks;
  const std::int32_t* lane_blocks;
  /// A span divides a chunk. If its sum is to be scaled, it lies in one block, which `span_blocks` gives.
  int span_log2;
  const std::int32_t* span_blocks;
};

/// What to prefetch meanwhile: kGroup runs, each `pace` bytes further at every step.
struct Streams {
  const std::byte* start;
  int64_t stride;
  int64_t pace;
};

template <class Decoder>
inline constexpr int64_t kStepColumns =
    Decoder::kVectors * kLanes<typename Decoder::C> * (Decoder::kPairs ? 2 : 1);

template <class Decoder>
HWY_INLINE StepScales scales_of(const WeightTile& tile, int row, std::size_t step) {
  return {tile.scales[row], tile.zeros[row], tile.blocks + step * Decoder::kGranules, tile.lane_blocks};
}

/// Stores columns [begin, end) of the tile in whole steps, for several rows of x to share the decoding.
template <class Decoder, class C = Decoder::C>
HWY_NOINLINE HWY_FLATTEN void expand_tile(const WeightTile& given, int64_t begin, int64_t end, C* to,
                                          int64_t pitch) {
  constexpr int64_t kStep = kStepColumns<Decoder>;
  const WeightTile tile = given;
  for (int row = 0; row < kGroup; ++row) {
    C* next = to + row * pitch;
    alignas(kLineBytes) std::byte padded[Decoder::kStepBytes] = {};
    for (int64_t column = begin; column < end; column += kStep, next += kStep) {
      const std::size_t step = static_cast<std::size_t>(column) / kStep;
      const std::byte* at = tile.values[row] + step * Decoder::kStepBytes;
      if (HWY_UNLIKELY(end - column < kStep)) {
        std::memcpy(padded, at, (end - column) * Decoder::kStepBytes / kStep);
        at = padded;
      }
      Decoder::decode(at, scales_of<Decoder>(tile, row, step),
                      [&](int v, Vec<C> weights) { store(weights, next + v * kLanes<C>); });
    }
  }
}

/// GCC would fold the vector's load into each use, and so run out of loads before multiplications.
template <class V>
HWY_INLINE void keep_in_register([[maybe_unused]] V& vector) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
  asm("" : "+v"(vector.raw));
#endif
}

/// Adds a step of pairs to sums[Set][kGroup]. The rows take turns at each vector, as the product is slow to
/// finish.
template <class Decoder, int Set, class PlaceOf>
HWY_INLINE void add_pairs(const WeightTile& tile, std::size_t step, const PlaceOf& place_of,
                          const float* const* x, Vec<float>* sums) {
  HWY_UNROLL(4)
  for (int v = 0; v < Decoder::kVectors; ++v) {
    Vec<float> weights[kGroup];
    HWY_UNROLL(4)
    for (int row = 0; row < kGroup; ++row)
      weights[row] = Decoder::vector(place_of(row), scales_of<Decoder>(tile, row, step), v);
    HWY_UNROLL(16)
    for (int i = 0; i < Set * kGroup; ++i) {
      const Vec<float> factors = load<float>(x[i / kGroup] + (step * Decoder::kVectors + v) * kLanes<float>);
      sums[i] = add_product<true>(weights[i % kGroup], factors, sums[i]);
    }
  }
}

/// Adds columns [begin, end) to totals[Set][kGroup], which are vectors. x is in the decoder's order, and padded
/// with zeros to a whole step.
template <class Decoder, int Set, class C = Decoder::C>
HWY_NOINLINE HWY_FLATTEN void multiply_tile(const WeightTile& given, int64_t begin, int64_t end,
                                            const C* const* x_rows, int64_t x_offset, Streams ahead,
                                            C* totals) {
  constexpr int64_t kStep = kStepColumns<Decoder>;
  const WeightTile tile = given;
  const C* x[Set];
  for (int n = 0; n < Set; ++n) x[n] = x_rows[n] + x_offset;
  const std::size_t whole_steps = static_cast<std::size_t>(end) / kStep;
  const int64_t last_bytes = end % kStep * Decoder::kStepBytes / kStep;
  alignas(kLineBytes) std::byte last[kGroup][Decoder::kStepBytes];
  for (int row = 0; row < kGroup && last_bytes > 0; ++row) {
    std::memset(last[row], 0, Decoder::kStepBytes);
    std::memcpy(last[row], tile.values[row] + whole_steps * Decoder::kStepBytes, last_bytes);
  }
  constexpr bool kScalesSteps = Decoder::kPairs && Decoder::kGranules > 0;
  for (const int64_t span = int64_t{1} << tile.span_log2; begin < end; begin += span) {
    Vec<C> sums[Set * kGroup];
    const auto clear = [&] {
      HWY_UNROLL(16)
      for (Vec<C>& sum : sums) sum = splat<C>(0);
    };
    const auto add_to_totals = [&](const auto& scale_of) {
      const Vec<C> scales[kGroup] = {scale_of(0), scale_of(1), scale_of(2), scale_of(3)};
      HWY_UNROLL(16)
      for (int i = 0; i < Set * kGroup; ++i)
        store(hn::MulAdd(sums[i], scales[i % kGroup], load<C>(totals + i * kLanes<C>)), totals + i * kLanes<C>);
    };
    clear();
    const auto add_step = [&](std::size_t step, const auto& place_of) {
      HWY_UNROLL(4)
      for (int row = 0; row < kGroup; ++row) {
        HWY_UNROLL(2)
        for (int64_t line = 0; line < Decoder::kStepBytes; line += kLineBytes)
          prefetch(ahead.start, row * ahead.stride + line);
        if constexpr (!Decoder::kPairs) {
          Decoder::decode(place_of(row), scales_of<Decoder>(tile, row, step), [&](int v, Vec<C> weights) {
            if constexpr (Set > 1 && std::is_same_v<Decoder, Floats<C>>) keep_in_register(weights);
            HWY_UNROLL(4)
            for (int n = 0; n < Set; ++n) {
              Vec<C>& sum = sums[n * kGroup + row];
              sum = hn::MulAdd(weights, load<C>(x[n] + (step * Decoder::kVectors + v) * kLanes<C>), sum);
            }
          });
        }
      }
      ahead.start += ahead.pace;
      if constexpr (kScalesSteps) clear();
      if constexpr (Decoder::kPairs) add_pairs<Decoder, Set>(tile, step, place_of, x, sums);
      if constexpr (kScalesSteps)
        add_to_totals([&](int row) { return Decoder::scale(scales_of<Decoder>(tile, row, step)); });
    };
    std::size_t step = static_cast<std::size_t>(begin) / kStep;
    const std::size_t span_end = static_cast<std::size_t>(begin + span) / kStep;
    for (; step < std::min(span_end, whole_steps); ++step)
      add_step(step, [&](int row) { return tile.values[row] + step * Decoder::kStepBytes; });
    if (HWY_UNLIKELY(step < span_end && last_bytes > 0)) add_step(step, [&](int row) { return last[row]; });
    if constexpr (!kScalesSteps) {
      const bool scaled = tile.span_blocks != nullptr;
      const int block = scaled ? tile.span_blocks[(begin + x_offset) >> tile.span_log2] : 0;
      add_to_totals([&](int row) { return splat<C>(scaled ? tile.scales[row][block] : 1); });
    }
  }
}

/// The loops for one format of weight.
template <class C>
struct TileKernels {
  using Multiply = decltype(&multiply_tile<Floats<C>, 1>);
  /// For one row of x, two, and so on. A weight that has `expand` may have only the first.
  std::array<Multiply, kWidestSet> multiply{};
  decltype(&expand_tile<Floats<C>>) expand = nullptr;
  int vectors;
  /// Columns.
  int64_t step;
  int64_t chunk;
  int granules;
  bool pairs;
  bool interleaved;
  bool scales_sums;
  C unit;

  template <class Decoder>
  static TileKernels of() {
    TileKernels kernels{.vectors = Decoder::kVectors,
                        .step = kStepColumns<Decoder>,
                        .chunk = kChunk<C> * (Decoder::kPairs ? 2 : 1),
                        .granules = Decoder::kGranules,
                        .pairs = Decoder::kPairs,
                        .interleaved = Decoder::kInterleaved,
                        .scales_sums = Decoder::kScalesSums,
                        .unit = Decoder::kUnit};
    kernels.multiply[0] = multiply_tile<Decoder, 1>;
    constexpr bool kExpands = Decoder::kGranules > 0 && !Decoder::kPairs;
    if constexpr (kExpands) kernels.expand = expand_tile<Decoder>;
    // AVX-512 decodes nibbles so cheaply that one set is quicker without the store: by 10 to 30% on an Ice
    // Lake.
    if constexpr (!kExpands || (Decoder::kInterleaved && kLanes<C> == 16)) {
      kernels.multiply[1] = multiply_tile<Decoder, 2>;
      if constexpr (kWidestSet > 2) kernels.multiply[2] = multiply_tile<Decoder, 3>;
      if constexpr (kWidestSet > 3) kernels.multiply[3] = multiply_tile<Decoder, 4>;
    }
    return kernels;
  }
};

template <Code Kind>
TileKernels<float> byte_kernels(bool narrow) {
  return narrow ? TileKernels<float>::of<ByteCodes<Kind, true>>()
                : TileKernels<float>::of<ByteCodes<Kind, false>>();
}

template <Code Kind, bool Zeros = false>
TileKernels<float> nibble_kernels(bool narrow) {
  return narrow ? TileKernels<float>::of<NibbleCodes<Kind, true, Zeros>>()
                : TileKernels<float>::of<NibbleCodes<Kind, false, Zeros>>();
}

#ifdef EAVES_FOR_AVX512
/// For a weight that has kernels_for.
inline std::optional<TileKernels<float>> pair_kernels(const Weight& weight) {
  using Kernels = TileKernels<float>;
  if (!weight.quantized) return Kernels::of<Bf16Pairs>();
  const bool narrow =
      weight.block.columns != weight.columns && weight.block.columns % kStepColumns<E4m3Pairs> != 0;
  if (weight.code == Code::e2m1) return Kernels::of<NibblePairs<Code::e2m1>>();
  if (weight.code == Code::uint4 && weight.zeros.data == nullptr)
    return Kernels::of<NibblePairs<Code::uint4>>();
  if (narrow || weight.code == Code::int8) return std::nullopt;
  return weight.code == Code::e4m3 ? Kernels::of<E4m3Pairs>() : Kernels::of<NibblePairs<Code::uint4, true>>();
}
#endif

/// Nothing for a weight that has to go through `restore`.
template <class C>
std::optional<TileKernels<C>> kernels_for(const Weight& weight) {
  using Kernels = TileKernels<C>;
  if (weight.values.column_stride != 1) return std::nullopt;
  if (weight.values.type == dtype_of<C>) return Kernels::template of<Floats<C>>();
  if constexpr (std::is_same_v<C, float>) {
    if (weight.values.type == DType::bf16) return Kernels::template of<Floats<bf16>>();
    if (weight.values.type == DType::f16) return Kernels::template of<Floats<f16>>();
    const int64_t width = weight.block.columns;
    const bool bytes = codes_per_byte(weight.code) == 1;
    const int64_t granule = bytes ? kLineBytes : 8 * kLanes<C>;
    const bool narrow = width != weight.columns && width % granule != 0;
    if (weight.columns > std::numeric_limits<std::int32_t>::max()) return std::nullopt;
    if (narrow && (bytes ? width % kLanes<C> != 0 : width % 8 != 0 || granule % width != 0))
      return std::nullopt;
    if (bytes)
      return weight.code == Code::e4m3 ? byte_kernels<Code::e4m3>(narrow) : byte_kernels<Code::int8>(narrow);
    if (weight.code == Code::e2m1) return nibble_kernels<Code::e2m1>(narrow);
    return weight.zeros.data != nullptr ? nibble_kernels<Code::uint4, true>(narrow)
                                        : nibble_kernels<Code::uint4>(narrow);
  }
  return std::nullopt;
}

}  // namespace eaves::cpu::EAVES_TARGET
HWY_AFTER_NAMESPACE();
