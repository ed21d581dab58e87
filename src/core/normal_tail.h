#pragma once

// The normal distribution's tail, to full relative precision however far out. For x >= 0,
//
//   P(X > x) = exp(-x^2 / 2) * t * series(1 - 2 * kCentre * t),  where t = 1 / (x + kCentre).
//
// The series interpolates at Chebyshev nodes, up to the x where the exponential vanishes.

#include <array>
#include <numbers>

namespace eaves {

template <class C>
struct NormalTail;

template <>
struct NormalTail<float> {
  static constexpr float kCentre = 4;
  /// Highest power first, with a relative error of 1.3e-8 up to 14.5.
  static constexpr std::array<float, 10> series() {
    return {-1.22983157e-4F, 1.94801851e-4F,  1.56931365e-3F, -3.52357406e-3F, -7.52721291e-3F,
            6.04064697e-2F,  -1.86523006e-1F, 3.87136680e-1F, -6.07896606e-1F, 7.55285139e-1F};
  }
};

template <>
struct NormalTail<double> {
  static constexpr double kCentre = 6;
  /// With a relative error of 2.4e-17 up to 39.
  static constexpr std::array<double, 22> series() {
    return {2.7054496637977873e-09, 9.219267258360884e-11,   -3.7811039740751345e-08, 1.2755843356530046e-08,
            3.0482400419138447e-07, -4.3577613504932496e-07, -1.7965827563569255e-06, 6.800543159426857e-06,
            1.0745924733200878e-06, -6.475370570084876e-05,  0.00018136059315872918,  3.287045300873762e-05,
            -0.0021316052225278694, 0.010029820572770708,    -0.03098531550819179,    0.07517191567509253,
            -0.15268023206435666,   0.26797424584136903,     -0.41390358577559627,    0.5689688918147889,
            -0.7010090295908655,    0.7773517718933621};
  }
};

/// The normal density at 0.
inline constexpr double kNormalPeak = std::numbers::inv_sqrtpi / std::numbers::sqrt2;

}  // namespace eaves
