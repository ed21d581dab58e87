#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "eaves/view.h"

namespace eaves {

/// A Scalar, or an array of the compute type that broadcasts to the data.
class Coefficient : public Scalar {
 public:
  Coefficient(double value) : Scalar(value) {}
  Coefficient(const Scalar& scalar) : Scalar(scalar) {}
  /// An array of one element, of any rank, is a Scalar. Any other has the value() NaN.
  Coefficient(const View& array);
  Coefficient(const MutableView& array) : Coefficient(View(array)) {}

  /// Nothing for a Scalar.
  [[nodiscard]] const std::optional<View>& array() const { return array_; }

 private:
  std::optional<View> array_;
};

struct CopyOptions {
  std::optional<Coefficient> alpha = std::nullopt;
  std::optional<Coefficient> bias = std::nullopt;
  /// Turns each result y into softcap * tanh(y / softcap).
  std::optional<double> softcap = std::nullopt;
};

/// out = x, bit for bit. With another type or any option, out = alpha * x + bias, rounded once: then x is any
/// float, u8 or i8, and out any float.
void copy(const View& x, const MutableView& out, const CopyOptions& options = {}, const Context& context = {});

/// Axis i of out is axis axes[i] of x. Negative axes count from the end.
void permute(const View& x, const Dims& axes, const MutableView& out, const Context& context = {});

struct PermuteMatrixOptions {
  bool inverse = false;
};

/// One of CUTLASS's GEMM layouts by name, such as "0213_row" with sizes {D1, D2}.
void permute_matrix(const View& x, std::string_view layout, const Dims& sizes, const MutableView& out,
                    const PermuteMatrixOptions& options = {}, const Context& context = {});

/// The shape of the result of permute_matrix for an input of this shape.
Dims permute_matrix_shape(const Dims& shape, std::string_view layout, const Dims& sizes,
                          const PermuteMatrixOptions& options = {});

/// out = x[indices] along axis 0. An index out of range is a ValueError on the CPU, and gives zeros on the GPU.
void take(const View& x, const View& indices, const MutableView& out, const Context& context = {});

/// The shape of the result of take.
Dims take_shape(const Dims& shape, const Dims& indices_shape);

struct ConcatOptions {
  int axis = 0;
};

/// Joins the arrays along one axis.
void concat(std::span<const View> arrays, const MutableView& out, const ConcatOptions& options = {},
            const Context& context = {});

}  // namespace eaves
