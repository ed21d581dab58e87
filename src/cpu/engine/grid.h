#pragma once

// Two-dimensional pieces of arrays: copied as they are, or converted to and from dense rows of the
// compute type. Every odd stride and rare type goes through here, so the kernels need not know them.

#include <cstddef>
#include <cstdlib>
#include <cstring>

#include "cpu/buffer.h"
#include "cpu/simd/simd.h"

HWY_BEFORE_NAMESPACE();
namespace eaves::cpu::EAVES_TARGET {

struct Extent {
  int64_t rows;
  int64_t columns;
};

/// In elements.
struct Strides {
  int64_t row;
  int64_t column;

  /// Whether a column's elements lie closer than a row's.
  [[nodiscard]] bool transposed() const { return row != 0 && std::abs(row) < std::abs(column); }
};

/// How many bytes ahead to prefetch from each of several runs that are visited in turn.
class Lookahead {
 public:
  Lookahead(int64_t runs, int64_t run_bytes, int64_t stride_bytes) : wrap_from_(runs) {
    if (runs == 1 || run_bytes >= 2 * kPrefetchBytes || (stride_bytes >= 0 && stride_bytes <= run_bytes))
      return;
    const int64_t runs_ahead = std::min(runs, divide_up(kPrefetchBytes, std::max(run_bytes, kLineBytes)));
    ahead_ = runs_ahead * stride_bytes;
    // After runs that lie far apart, the caller most likely turns to the ones beside them.
    if (std::abs(stride_bytes) > 4 * run_bytes) wrap_from_ = runs - runs_ahead;
    wrapped_ = run_bytes - wrap_from_ * stride_bytes;
  }

  [[nodiscard]] int64_t from(int64_t run) const { return run < wrap_from_ ? ahead_ : wrapped_; }

 private:
  int64_t wrap_from_;
  int64_t ahead_ = kPrefetchBytes;
  int64_t wrapped_ = 0;
};

template <int64_t Bytes>
HWY_API void move_bytes(std::byte* to, const std::byte* from) {
  if constexpr (Bytes < 16) {
    std::memcpy(to, from, Bytes);
  } else {
    const hn::CappedTag<std::uint8_t, Bytes> d;
    constexpr int64_t kStep = hn::MaxLanes(d);
    HWY_UNROLL(4)
    for (int64_t i = 0; i < Bytes; i += kStep) {
      detail::store_lanes(detail::load_lanes(d, from + i, Whole{}), d, to + i, Whole{});
    }
  }
}

/// Copies `runs` runs of `bytes` each. The strides are in bytes.
void copy_runs(std::byte* to, int64_t to_stride, const std::byte* from, int64_t from_stride, int64_t runs,
               int64_t bytes);

/// Copies elements of `width` bytes, at most 8.
void copy_grid(void* to, Strides to_strides, const void* from, Strides from_strides, Extent extent,
               int64_t width);

/// Converts to rows that lie `pitch` apart. Up to a vector's worth after each row may be zeroed, where no
/// later row lies. Booleans become the mask that they stand for: 0 for true and -inf for false.
template <class C>
void widen(Input from, Strides strides, Extent extent, C* to, int64_t pitch);

/// Rounds rows that lie `pitch` apart.
template <class C>
void narrow(const C* from, int64_t pitch, Output to, Strides strides, Extent extent);

template <class C>
void widen(Input from, int64_t stride, int64_t count, C* to) {
  widen(from, {0, stride}, {1, count}, to, count);
}

template <class C>
void narrow(const C* from, Output to, int64_t stride, int64_t count) {
  narrow(from, count, to, {0, stride}, {1, count});
}

/// The elements themselves if they are dense and of type C, and otherwise `spare`, filled with them.
template <class C>
const C* view_or_widen(Input from, int64_t stride, int64_t count, C* spare) {
  if (from.type == dtype_of<C> && stride == 1) return static_cast<const C*>(from.data);
  widen(from, stride, count, spare);
  return spare;
}

/// Calls body(std::type_identity<C>{}) with the compute type of a float type.
template <class Body>
void with_compute_type(DType type, const Body& body) {
  with_type<float, double>(compute_type(type), body);
}

/// Calls body(std::type_identity<T>{}) for a float type that C holds exactly.
template <class C, class Body>
void with_float_up_to(DType type, const Body& body) {
  if constexpr (std::is_same_v<C, double>) {
    with_any_float(type, body);
  } else {
    with_type<e4m3, e5m2, f16, bf16, float>(type, body);
  }
}

}  // namespace eaves::cpu::EAVES_TARGET
HWY_AFTER_NAMESPACE();
