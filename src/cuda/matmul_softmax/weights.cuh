#pragma once

// In matmul_softmax the exponentials cost as much as the products. So most scores take a quick path of one
// fused multiply-add each, and the rest a careful one that handles anything.

#include "cuda/device/math.cuh"

namespace eaves::cuda {

/// What turns a product into a score in base four, and in base two. The kernels have no registers to spare for
/// these, so they come from the host.
struct ScoreScale {
  float base_four;
  float base_two;

  static ScoreScale of(double scale) {
    const auto base_four = static_cast<float>(scale * (std::numbers::log2e / 2));
    return {base_four, 2 * base_four};
  }
};

/// A row's sum of exponentials against a shift. The shift is one of its scores, though not always the peak.
/// With a mask, x is the score itself, in base e. Without one, x is a product and a score is scale * x in base
/// four: in base two the largest scores would overflow, and doubling is exact and can be done once for a row.
template <bool Masked>
struct RowWeights {
  float shift = -kInfinity<float>;
  float total = 0;

  /// Past this, a rounded score may be too far from the exact one to serve as its shift.
  static constexpr float kLargestExact = 0x1p23F;
  /// A tile that sums to more has outgrown the shift.
  static constexpr float kLargestTileTotal = 0x1p20F;
  /// A shift under this has the precision to take in the total's logarithm.
  static constexpr float kLargestFolded = Masked ? 128 : 64;

  static EAVES_DEVICE float exp(float difference) {
    return Masked ? fast_exp(difference) : fast_exp2(2 * difference);
  }
  static EAVES_DEVICE float score(float x, float scale) { return Masked ? x : rounded_product(x, scale); }

  static EAVES_DEVICE float quick_weight(float x, const ScoreScale& scale, float shift) {
    return Masked ? exp(x - shift) : fast_exp2(fmaf(x, scale.base_two, -2 * shift));
  }

  /// The same as quick_weight(), wherever that is used and the weight counts.
  static EAVES_DEVICE float careful_weight(float x, float scale, float shift, bool seen) {
    const float rounded = score(x, scale);
    const float difference =
        Masked || std::abs(rounded) >= kLargestExact ? rounded - shift : fmaf(x, scale, -shift);
    return exp(seen ? difference : -kInfinity<float>);
  }

  [[nodiscard]] EAVES_DEVICE bool keeps(float tile_total) const {
    return tile_total <= kLargestTileTotal && std::abs(shift) < (Masked ? kInfinity<float> : kLargestExact / 2);
  }

  /// The shift against which the row's weights sum to one.
  [[nodiscard]] EAVES_DEVICE float folded_shift() const {
    return shift + (Masked ? std::log(total) : std::log2(total) / 2);
  }

  [[nodiscard]] EAVES_DEVICE RowWeights under(float higher) const {
    return {higher, total * exp(shift - shift_for(higher))};
  }

  static EAVES_DEVICE Partial<float> join(const Partial<float>& a, const Partial<float>& b) {
    const float higher = max_or_nan(a.peak, b.peak);
    return {higher,
            RowWeights{a.peak, a.total}.under(higher).total + RowWeights{b.peak, b.total}.under(higher).total};
  }
};

}  // namespace eaves::cuda
