#include "cpu/engine/grid.h"

#include <utility>

#include "cpu/simd/transpose.h"

HWY_BEFORE_NAMESPACE();
namespace eaves::cpu::EAVES_TARGET {
namespace {

/// Elements converted at a time where they must first be gathered, or afterwards scattered.
constexpr int64_t kStaged = 2048;

/// Runs of Step to 2 * Step bytes take one move, or two that overlap.
template <int64_t Step>
HWY_FLATTEN void copy_short_runs(std::byte* to, int64_t to_stride, const std::byte* from, int64_t from_stride,
                                 int64_t runs, int64_t bytes) {
  constexpr int64_t kRunsAhead = 32;
  const int64_t last = bytes - Step;
  // Tiny runs mostly share lines, and so their prefetches.
  constexpr int64_t kBatch = std::clamp<int64_t>(16 / Step, 1, 4);
  const auto copy = [&](auto exact) {
    const auto copy_run = [&] {
      move_bytes<Step>(to, from);
      if (!exact) move_bytes<Step>(to + last, from + last);
      to += to_stride;
      from += from_stride;
    };
    for (; runs >= kBatch; runs -= kBatch) {
      prefetch(from, kBatch * kRunsAhead * from_stride);
      prefetch(to, kBatch * kRunsAhead * to_stride);
      HWY_UNROLL(4)
      for (int k = 0; k < kBatch; ++k) copy_run();
    }
    for (; runs > 0; --runs) copy_run();
  };
  if (last == 0) {
    copy(std::true_type{});
  } else {
    copy(std::false_type{});
  }
}

void copy_long_runs(std::byte* to, int64_t to_stride, const std::byte* from, int64_t from_stride, int64_t runs,
                    int64_t bytes) {
  const Lookahead reads(runs, bytes, from_stride);
  const Lookahead writes(runs, bytes, to_stride);
  const int64_t last = bytes - kLineBytes;
  for (int64_t run = 0; run < runs; ++run, to += to_stride, from += from_stride) {
    const int64_t read_ahead = reads.from(run);
    const int64_t write_ahead = writes.from(run);
    const auto copy_line = [&](int64_t at) {
      prefetch(from + at, read_ahead);
      prefetch(to + at, write_ahead);
      move_bytes<kLineBytes>(to + at, from + at);
    };
    copy_line(0);
    const auto skew = static_cast<int64_t>(std::bit_cast<std::uintptr_t>(to) % kLineBytes);
    for (int64_t at = kLineBytes - skew; at < last; at += kLineBytes) copy_line(at);
    copy_line(last);
  }
}

/// `from` has dense columns and `to` dense rows, at least a square high and a vector wide. The last block
/// each way overlaps the one before it.
template <class U>
void transpose(std::byte* to, int64_t to_stride, const std::byte* from, int64_t from_stride, Extent extent) {
  for (int64_t next_column = 0; next_column < extent.columns; next_column += kLanes<U>) {
    const int64_t column = std::min(next_column, extent.columns - kLanes<U>);
    for (int64_t next_row = 0; next_row < extent.rows; next_row += kSquare<U>) {
      const int64_t row = std::min(next_row, extent.rows - kSquare<U>);
      const std::byte* source = from + column * from_stride + row * kBytes<U>;
      std::byte* target = to + row * to_stride + column * kBytes<U>;
      transpose_tall<U>([&](int i) { return source + i * from_stride; },
                        [&](int i) { return target + i * to_stride; });
    }
  }
}

/// The same for rows at least a square wide, and at least a vector's worth of them.
template <class U>
void transpose_short_rows(std::byte* to, int64_t to_stride, const std::byte* from, int64_t from_stride,
                          Extent extent) {
  for (int64_t next_row = 0; next_row < extent.rows; next_row += kLanes<U>) {
    const int64_t row = std::min(next_row, extent.rows - kLanes<U>);
    for (int64_t next_column = 0; next_column < extent.columns; next_column += kSquare<U>) {
      const int64_t column = std::min(next_column, extent.columns - kSquare<U>);
      const std::byte* source = from + column * from_stride + row * kBytes<U>;
      transpose_flat<U>([=](int i) { return source + i * from_stride; },
                        to + row * to_stride + column * kBytes<U>, to_stride);
    }
  }
}

/// The same for a few rows that are interleaved in `from`, as an image's channels are.
template <class U, int Rows>
void split_rows(std::byte* to, int64_t to_stride, const std::byte* from, int64_t /*from_stride*/,
                Extent extent) {
  for (int64_t next = 0; next < extent.columns; next += kLanes<U>) {
    const int64_t at = std::min(next, extent.columns - kLanes<U>) * kBytes<U>;
    deinterleave<U, Rows>(from + Rows * at, to + at, to_stride);
  }
}

template <class C, class Lanes>
HWY_INLINE HWY_FLATTEN Vec<C> load_mask(const bool* from, Lanes lanes) {
  const hn::Rebind<std::int32_t, Tag<C>> d32;
  const auto bytes = detail::load_lanes(hn::Rebind<std::uint8_t, Tag<C>>(), from, lanes);
  const hn::RebindToFloat<decltype(d32)> df;
  const auto hidden = hn::RebindMask(df, hn::Eq(hn::PromoteTo(d32, bytes), hn::Zero(d32)));
  const auto mask = hn::IfThenElseZero(hidden, hn::Set(df, -kInfinity<float>));
  if constexpr (std::is_same_v<C, float>) {
    return mask;
  } else {
    return hn::PromoteTo(Tag<C>(), mask);
  }
}

template <class C, class T>
HWY_NOINLINE HWY_FLATTEN void widen_rows(const T* from, int64_t stride, Extent extent, C* to, int64_t pitch) {
  const Lookahead lookahead(extent.rows, extent.columns * kBytes<T>, stride * kBytes<T>);
  for (int64_t row = 0; row < extent.rows; ++row, from += stride, to += pitch) {
    const int64_t ahead = lookahead.from(row);
    const auto convert = [&](int64_t i, auto lanes) {
      if constexpr (std::is_same_v<T, bool>) {
        store(load_mask<C>(from + i, lanes), to + i);
      } else {
        store(load<C>(from + i, lanes), to + i);
      }
    };
    int64_t done = 0;
    if constexpr (sizeof(T) == 2 && sizeof(C) == 4) {
      for (; done + 2 * kLanes<C> <= extent.columns; done += 2 * kLanes<C>) {
        prefetch(from + done, ahead);
        convert(done, Whole{});
        convert(done + kLanes<C>, Whole{});
      }
    }
    for_each_vector<C>(extent.columns - done, [&](int64_t i, auto lanes) {
      prefetch(from + done + i, ahead);
      convert(done + i, lanes);
    });
  }
}

template <class C, class T>
HWY_NOINLINE void narrow_rows(const C* from, int64_t pitch, T* to, int64_t stride, Extent extent) {
  const Lookahead lookahead(extent.rows, extent.columns * kBytes<T>, stride * kBytes<T>);
  for (int64_t row = 0; row < extent.rows; ++row, from += pitch, to += stride) {
    const int64_t ahead = lookahead.from(row);
    int64_t done = 0;
    if constexpr (sizeof(T) == 2 && sizeof(C) == 4) {
      for (; done + 2 * kLanes<C> <= extent.columns; done += 2 * kLanes<C>) {
        prefetch(to + done, ahead);
        store_pair(load<C>(from + done), load<C>(from + done + kLanes<C>), to + done);
      }
    }
    for_each_vector<C>(extent.columns - done, [&](int64_t i, auto lanes) {
      prefetch(to + done + i, ahead);
      store(load<C>(from + done + i, lanes), to + done + i, lanes);
    });
  }
}

/// Rows that follow each other directly on both sides are one row.
Extent flatten(Extent extent, int64_t stride, int64_t pitch) {
  return stride == extent.columns && pitch == extent.columns ? Extent{1, extent.rows * extent.columns} : extent;
}

template <class C>
void widen_dense(Input from, int64_t stride, Extent extent, C* to, int64_t pitch) {
  const auto convert = [&]<class T>(std::type_identity<T>) {
    widen_rows(static_cast<const T*>(from.data), stride, flatten(extent, stride, pitch), to, pitch);
  };
  if (from.type == DType::boolean) {
    convert(std::type_identity<bool>{});
  } else if (from.type == DType::u8) {
    convert(std::type_identity<std::uint8_t>{});
  } else if (from.type == DType::i8) {
    convert(std::type_identity<std::int8_t>{});
  } else {
    with_float_up_to<C>(from.type, convert);
  }
}

template <class C>
void narrow_dense(const C* from, int64_t pitch, Output to, int64_t stride, Extent extent) {
  with_float_up_to<C>(to.type, [&]<class T>(std::type_identity<T>) {
    narrow_rows(from, pitch, static_cast<T*>(to.data), stride, flatten(extent, stride, pitch));
  });
}

/// The shape of the pieces to stage, near a square if the grid is transposed. Their width is the grid's
/// or a whole number of vectors.
Extent staged_piece(Strides strides, Extent extent) {
  const bool transposed = std::abs(strides.row) < std::abs(strides.column);
  const int64_t least_rows = transposed ? std::min<int64_t>(extent.rows, 32) : 1;
  const int64_t columns = std::min(extent.columns, divide(kStaged, least_rows) / kLineBytes * kLineBytes);
  return {divide(kStaged, columns), columns};
}

/// Calls body(row, column, part) for the pieces that cover a grid.
template <class Body>
void for_each_piece(Extent extent, Extent piece, const Body& body) {
  for (int64_t row = 0; row < extent.rows; row += piece.rows) {
    for (int64_t column = 0; column < extent.columns; column += piece.columns)
      body(row, column,
           Extent{std::min(piece.rows, extent.rows - row), std::min(piece.columns, extent.columns - column)});
  }
}

}  // namespace

void copy_runs(std::byte* to, int64_t to_stride, const std::byte* from, int64_t from_stride, int64_t runs,
               int64_t bytes) {
  static constexpr std::array kByLog2 = {copy_short_runs<1>, copy_short_runs<2>,  copy_short_runs<4>,
                                         copy_short_runs<8>, copy_short_runs<16>, copy_short_runs<32>,
                                         copy_long_runs};
  if (to_stride == bytes && from_stride == bytes) bytes *= std::exchange(runs, 1);
  const auto capped = static_cast<unsigned>(std::min(bytes, kLineBytes));
  kByLog2[std::bit_width(capped) - 1](to, to_stride, from, from_stride, runs, bytes);
}

void copy_grid(void* to, Strides to_strides, const void* from, Strides from_strides, Extent extent,
               int64_t width) {
  const auto swap_axes = [&] {
    std::swap(extent.rows, extent.columns);
    std::swap(to_strides.row, to_strides.column);
    std::swap(from_strides.row, from_strides.column);
  };
  auto* target = static_cast<std::byte*>(to);
  const auto* source = static_cast<const std::byte*>(from);
  if (to_strides.column != 1 && to_strides.row == 1) swap_axes();
  const bool channels = from_strides.column == extent.rows && (extent.rows == 3 || extent.rows == 4) &&
                        extent.columns * width >= kLanes<std::uint8_t>;
  if (to_strides.column == 1 && from_strides.column == 1) {
    copy_runs(target, to_strides.row * width, source, from_strides.row * width, extent.rows,
              extent.columns * width);
  } else if (to_strides.column == 1 && from_strides.row == 1 &&
             (channels || std::min(extent.rows, extent.columns) * width >= 16) &&
             std::max(extent.rows, extent.columns) * width >= kLanes<std::uint8_t>) {
    with_width(width, [&]<class U>(std::type_identity<U>) {
      auto kernel = extent.columns >= kLanes<U> ? transpose<U> : transpose_short_rows<U>;
      if (channels) kernel = extent.rows == 3 ? split_rows<U, 3> : split_rows<U, 4>;
      kernel(target, to_strides.row * width, source, from_strides.column * width, extent);
    });
  } else {
    if (extent.rows > extent.columns) swap_axes();
    for (int64_t row = 0; row < extent.rows; ++row) {
      copy_runs(target + row * to_strides.row * width, to_strides.column * width,
                source + row * from_strides.row * width, from_strides.column * width, extent.columns, width);
    }
  }
}

template <class C>
void widen(Input from, Strides strides, Extent extent, C* to, int64_t pitch) {
  if (extent.rows == 0 || extent.columns == 0) return;
  if (strides.column == 1 || extent.columns == 1) {
    widen_dense(from, strides.row, extent, to, pitch);
    return;
  }
  if (from.type == dtype_of<C> && extent.columns % kLanes<C> == 0) {
    copy_grid(to, {pitch, 1}, from.data, strides, extent, kBytes<C>);
    return;
  }
  // A row's overhang must not land on a row already written, so tight rows are not cut into pieces.
  Extent piece = staged_piece(strides, extent);
  if (piece.columns < extent.columns && pitch < round_up(extent.columns, kLanes<C>)) piece.rows = 1;
  alignas(kLineBytes) std::byte staged[kStaged * sizeof(C)];
  for_each_piece(extent, piece, [&](int64_t row, int64_t column, Extent part) {
    const Input source = advance(from, row * strides.row + column * strides.column);
    copy_grid(staged, {part.columns, 1}, source.data, strides, part, size_of(from.type));
    widen_dense({staged, from.type}, part.columns, part, to + row * pitch + column, pitch);
  });
}

template <class C>
void narrow(const C* from, int64_t pitch, Output to, Strides strides, Extent extent) {
  if (extent.rows == 0 || extent.columns == 0) return;
  if (strides.column == 1 || extent.columns == 1) {
    narrow_dense(from, pitch, to, strides.row, extent);
    return;
  }
  if (to.type == dtype_of<C>) {
    copy_grid(to.data, strides, from, {pitch, 1}, extent, kBytes<C>);
    return;
  }
  const Extent piece = staged_piece(strides, extent);
  alignas(kLineBytes) std::byte staged[kStaged * sizeof(C)];
  for_each_piece(extent, piece, [&](int64_t row, int64_t column, Extent part) {
    const Output target = advance(to, row * strides.row + column * strides.column);
    narrow_dense(from + row * pitch + column, pitch, {staged, to.type}, part.columns, part);
    copy_grid(target.data, strides, staged, {part.columns, 1}, part, size_of(to.type));
  });
}

template void widen(Input, Strides, Extent, float*, int64_t);
template void widen(Input, Strides, Extent, double*, int64_t);
template void narrow(const float*, int64_t, Output, Strides, Extent);
template void narrow(const double*, int64_t, Output, Strides, Extent);

}  // namespace eaves::cpu::EAVES_TARGET
HWY_AFTER_NAMESPACE();
