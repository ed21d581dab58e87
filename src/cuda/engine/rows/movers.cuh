#pragma once

// The movers, which carry a tile between memory and shared memory. `Load` gives the direction.

#include <utility>

#include "cuda/engine/rows/tile.cuh"

namespace eaves::cuda {

/// One is the thread's crew, and the other its place in it.
EAVES_DEVICE int low_bits(const Staging& staging) { return thread_index() & ((1 << staging.crew_shift) - 1); }
EAVES_DEVICE int high_bits(const Staging& staging) { return thread_index() >> staging.crew_shift; }

/// Copies a pack for every `step` of `count`, and moves on by each side's stride.
template <bool Load>
EAVES_DEVICE void move_packs(std::byte* memory, int64_t memory_stride, std::byte* shared, int shared_stride,
                             int count, int step) {
  const auto move = [&]<int N>(std::integral_constant<int, N>) {
    [[maybe_unused]] Pack<uint32_t> packs[N];
#pragma unroll
    for (int i = 0; i < N; ++i, shared += shared_stride) {
      if constexpr (Load) {
        copy_async(shared, std::exchange(memory, memory + memory_stride));
      } else {
        packs[i] = load(reinterpret_cast<const uint32_t*>(shared));
      }
    }
    if constexpr (!Load) {
#pragma unroll
      for (int i = 0; i < N; ++i, memory += memory_stride) store_global(memory, packs[i].word);
    }
  };
#pragma unroll 1
  for (; count > 3 * step; count -= 4 * step) move(std::integral_constant<int, 4>{});
#pragma unroll 1
  for (; count > 0; count -= step) move(std::integral_constant<int, 1>{});
}

/// Copies rows of unit stride in aligned packs. A load takes the whole packs around a span, except where they
/// would leave the array.
template <bool Load>
EAVES_DEVICE void move_spans(const RowLaunch& launch, int array) {
  // Results have no element of one byte.
  using Unit = Raw<Load ? 1 : 2>;
  const Staging& staging = launch.operands[array];
  const Tile::Operand& operand = Tile::of_block().operands[array];
  const int member = low_bits(staging);
  const int step = staging.crew_size * kPackBytes;
#pragma unroll 1
  for (int row = high_bits(staging), spans = operand.spans; row < spans; row += staging.crews) {
    std::byte* memory = row_in_memory(launch, array, row);
    std::byte* shared = row_in_shared(launch, array, row);
    int begin = 0;
    int end = (Load && launch.ragged && !staging.flat ? Tile::visible()[row] : operand.span) * staging.width;
    if (staging.downwards) {
      // The rest of this crew's rows are like this one. Those between the first and last are inside if they
      // are.
      const std::byte* last_end = memory + (spans - 1 - row) * staging.row_stride + end;
      if (staging.whole_packs || (Load && launch.extents[array].holds_packs_around(memory, last_end))) {
#pragma unroll 1
        for (int at = member * kPackBytes - misalignment(memory); at < end; at += step) {
          move_packs<Load>(memory + at, staging.crews * staging.row_stride, shared + at,
                           staging.crews * staging.pitch, spans - row, staging.crews);
        }
        return;
      }
    }
    if (!staging.whole_packs && end > 0) {
      const int shift = misalignment(memory);
      if (Load && launch.extents[array].holds_packs_around(memory, memory + end)) {
        begin = -shift;
      } else {
        begin = std::min(end, -shift & (kPackBytes - 1));
        const int tail = (end - begin) & (kPackBytes - 1);
        end -= tail;
#pragma unroll 1
        for (int i = member * kWidth<Unit>; i < begin + tail; i += staging.crew_size * kWidth<Unit>) {
          const int at = i < begin ? i : end + i - begin;
          *reinterpret_cast<Unit*>((Load ? shared : memory) + at) =
              *reinterpret_cast<const Unit*>((Load ? memory : shared) + at);
        }
      }
    }
    if (staging.bulk) {
      if (member != 0 || end <= begin) continue;
      const int bytes = (end - begin + kPackBytes - 1) & -kPackBytes;
      Load ? Tile::of_block().loads.start(shared + begin, memory + begin, bytes)
           : store_bulk(memory + begin, shared + begin, bytes);
      continue;
    }
    begin += member * kPackBytes;
    move_packs<Load>(memory + begin, step, shared + begin, step, end - begin, step);
  }
}

/// Moves quads of columns by element, or by packs of `Rows` neighbouring rows, which it transposes.
template <bool Load, class T, int Rows>
EAVES_DEVICE void move_quads(const RowLaunch& launch, int array) {
  const int rows = Tile::of_block().operands[array].spans;
  const int columns = Tile::of_block().place.columns;
  // As many as 32 registers hold, or 16 single elements.
  constexpr int kInFlight = Rows == 1 ? (kWidth<T> == 8 ? 2 : 4) : 2 * kChunkBytes / (Rows * kQuad * kWidth<T>);
  const Staging& staging = launch.operands[array];
  const int step = staging.crew_size * kQuad;
  const int member = staging.along_rows ? high_bits(staging) : low_bits(staging);
#pragma unroll 1
  for (int row = (staging.along_rows ? low_bits(staging) : high_bits(staging)) * Rows; row < rows;
       row += staging.crews * Rows) {
    std::byte* memory = row_in_memory(launch, array, row);
    std::byte* shared = row_in_shared(launch, array, row);
    // Otherwise what follows from the row is kept across the loads, and spills.
    row = opaque(row);
    const auto in_memory = [&](int column) {
      return reinterpret_cast<T*>(memory + column * staging.column_stride);
    };
    const auto in_shared = [&](int r, int column) {
      return reinterpret_cast<T*>(shared + r * staging.pitch) + column;
    };
#pragma unroll 1
    for (int first = member * kQuad; first < columns; first += step * (Load ? kInFlight : 1)) {
      if constexpr (Load) {
        Pack<T, Rows> across[kInFlight][kQuad] = {};
#pragma unroll
        for (int q = 0; q < kInFlight; ++q) {
          if (first + q * step >= columns) break;
#pragma unroll
          for (int i = 0; i < kQuad; ++i)
            across[q][i] = load<T, Rows>(in_memory(std::min(first + q * step + i, columns - 1)));
        }
#pragma unroll
        for (int q = 0; q < kInFlight; ++q) {
          if (first + q * step >= columns) break;
#pragma unroll
          for (int r = 0; r < Rows; ++r) {
            Pack<T, kQuad> quad{};
#pragma unroll
            for (int i = 0; i < kQuad; ++i) quad.insert(i, across[q][i].bits(r));
            store(in_shared(r, first + q * step), quad);
          }
        }
      } else {
        Pack<T, kQuad> quads[Rows];
#pragma unroll
        for (int r = 0; r < Rows; ++r) quads[r] = load<T, kQuad>(in_shared(r, first));
#pragma unroll
        for (int i = 0; i < kQuad; ++i) {
          Pack<T, Rows> across{};
#pragma unroll
          for (int r = 0; r < Rows; ++r) across.insert(r, quads[r].bits(i));
          if (first + i < columns) store(in_memory(first + i), across);
        }
      }
    }
  }
}

/// Moves those of the given operands that are not spans. The loop stays rolled, since its body is long.
template <bool Load>
EAVES_DEVICE void move_strided(const RowLaunch& launch, unsigned operands) {
#pragma unroll 1
  for (int array = 0; operands >> array != 0; ++array) {
    if ((operands >> array & 1) == 0) continue;
    const int width = launch.operands[array].width;
    if (launch.operands[array].mover == Mover::transpose) {
      width == 2 ? move_quads<Load, Raw<2>, kQuad>(launch, array)
                 : move_quads<Load, Raw<4>, kQuad>(launch, array);
    } else if (width == 2) {
      move_quads<Load, Raw<2>, 1>(launch, array);
    } else if (width == 4) {
      move_quads<Load, Raw<4>, 1>(launch, array);
    } else if (width == 8) {
      move_quads<Load, Raw<8>, 1>(launch, array);
    } else if constexpr (Load) {
      move_quads<Load, Raw<1>, 1>(launch, array);
    }
  }
}

/// `Operands` has a bit for each that the operation reads, or writes. Loads are complete after await_tile().
template <bool Load, unsigned Operands>
EAVES_DEVICE void move_tile(const RowLaunch& launch, unsigned wanted = Operands) {
#pragma unroll
  for (int array = 0; array < kMaxRowOperands; ++array) {
    if (((Operands & wanted & launch.spans) >> array & 1) != 0) move_spans<Load>(launch, array);
  }
  if (Load) commit_copies();
  move_strided<Load>(launch, Operands & wanted & launch.strided);
}

EAVES_DEVICE void await_tile(const RowLaunch& launch) {
  wait_copies();
  __syncthreads();
  if (launch.bulk != 0) Tile::of_block().loads.wait();
}

template <unsigned Operands>
EAVES_DEVICE void store_tile(const RowLaunch& launch) {
  const bool bulk = (launch.bulk & Operands) != 0;
  if (bulk) offer_to_bulk_stores();
  __syncthreads();
  move_tile<false, Operands>(launch);
  if (bulk) finish_bulk_stores();
}

}  // namespace eaves::cuda
