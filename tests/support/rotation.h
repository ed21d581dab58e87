#pragma once

// The reference for everything that rotates heads.

#include "support/case.h"

namespace eaves::test {

/// cos and sin by (token, pair), and how far from them an implementation's own may be.
struct Angles {
  int64_t pairs;
  Values cos;
  Values sin;
  double error;
};

/// Rotates (..., token, head, feature) values.
Expected rotated(const Array& heads, const Angles& angles, bool interleaved);

/// The angles of positions that broadcast to `tokens`, with the error that is promised for the type.
Angles exact_angles(const RopeFrequencies& frequencies, const Array& positions, const Shape& tokens,
                    DType type);

/// At least 2, and usually one that models use.
int64_t draw_head_size(Case& c);
int64_t draw_pairs(Case& c, int64_t features);
RopeFrequencies draw_frequencies(Case& c, int64_t features);
/// From all of the range that is promised for the type, with a leading 3 where there are sections.
Array draw_positions(Case& c, const RopeFrequencies& frequencies, const Shape& tokens, DType type);

}  // namespace eaves::test
