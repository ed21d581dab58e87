// Concatenation, in blocks of rows that stay in L1 while every piece passes over them.

#include "cpu/move/reorder.h"
#include "cpu/parallel.h"
#include "problem/move.h"

HWY_BEFORE_NAMESPACE();
namespace eaves::cpu::EAVES_TARGET {
namespace {

/// Copies the columns from `begin` to `end` of some rows.
void concat_block(const ConcatProblem& problem, int64_t row, int64_t rows, int64_t begin, int64_t end) {
  const int64_t width = problem.width;
  std::byte* out = static_cast<std::byte*>(problem.out) + row * problem.out_row_stride * width;
  int64_t start = 0;
  for (const ConcatProblem::Piece& piece : problem.pieces) {
    if (start >= end) break;
    const int64_t first = std::max(begin, start);
    const int64_t columns = std::min(end, start + piece.columns) - first;
    if (columns > 0) {
      const auto* in =
          static_cast<const std::byte*>(piece.data) + (row * piece.row_stride + first - start) * width;
      copy_runs(out + first * width, problem.out_row_stride * width, in, piece.row_stride * width, rows,
                columns * width);
    }
    start += piece.columns;
  }
}

void concat_runs(const ConcatProblem& problem) {
  constexpr int64_t kBlockBytes = 8 << 10;
  // Long rows are cut into spans for the threads.
  constexpr int64_t kSpanBytes = 64 << 10;
  constexpr int64_t kMostSpans = 256;
  const int64_t row_bytes = problem.columns * problem.width;
  const int64_t block_rows = divide_up(kBlockBytes, row_bytes);
  const int64_t spans = std::min(kMostSpans, divide_up(row_bytes, kSpanBytes));
  const int64_t span = divide_up(problem.columns, spans);
  const int64_t block_bytes = block_rows * span * problem.width;
  parallel_for(divide_up(problem.rows, block_rows) * spans, 2 * block_bytes, [&](int64_t begin, int64_t end) {
    for (int64_t block = begin; block < end; ++block) {
      const int64_t row = block / spans * block_rows;
      const int64_t column = block % spans * span;
      concat_block(problem, row, std::min(block_rows, problem.rows - row), column, column + span);
    }
  });
}

/// Dense rows are written in order, in whole moves that overrun each piece, so every array is one plain stream.
/// Returns false for others.
bool concat_overrunning(const ConcatProblem& problem) {
  constexpr int64_t kMove = 32;
  const int64_t width = problem.width;
  const int64_t row_bytes = problem.columns * width;
  // Outside these, a piece at a time is as quick on an AMD EPYC (Zen 5), or quicker.
  if (row_bytes < 24 * std::ssize(problem.pieces) || row_bytes > (8 << 10)) return false;
  if (problem.out_row_stride != problem.columns) return false;
  int64_t narrowest = problem.columns;
  for (const ConcatProblem::Piece& piece : problem.pieces) {
    if (piece.row_stride != piece.columns) return false;
    if (piece.columns > 0) narrowest = std::min(narrowest, piece.columns);
  }
  // The last rows would overrun a piece, or another thread's share.
  const int64_t careful_rows = divide_up(kMove, narrowest * width);
  parallel_for(problem.rows, 2 * row_bytes, [&](int64_t begin, int64_t end) {
    const int64_t careful = std::max(begin, end - careful_rows);
    std::byte* to = static_cast<std::byte*>(problem.out) + begin * row_bytes;
    const std::span pieces = problem.pieces;
    for (int64_t row = begin; row < careful; ++row) {
      for (const ConcatProblem::Piece& piece : pieces) {
        const int64_t bytes = piece.columns * width;
        const std::byte* from = static_cast<const std::byte*>(piece.data) + row * bytes;
        for (int64_t at = 0; at < bytes; at += kMove) {
          prefetch(from + at);
          prefetch(to + at);
          move_bytes<kMove>(to + at, from + at);
        }
        to += bytes;
      }
    }
    concat_block(problem, careful, end - careful, 0, problem.columns);
  });
  return true;
}

/// The shuffle that interleaves so many rows of each piece, which lie one piece after the other.
std::optional<Reordering> interleaving(const ConcatProblem& problem, int64_t rows) {
  std::vector<std::uint16_t> sources;
  for (int64_t row = 0; row < rows; ++row) {
    int64_t start = 0;
    for (const ConcatProblem::Piece& piece : problem.pieces) {
      for (int64_t column = 0; column < piece.columns; ++column)
        sources.push_back((start * rows + row * piece.columns + column) * problem.width);
      start += piece.columns;
    }
  }
  return Reordering::shuffling(std::move(sources), problem.width);
}

/// Rows of a few bytes are shuffled together, which beats a move for each piece. Returns false for others.
bool concat_shuffling(const ConcatProblem& problem) {
  constexpr int64_t kBlockBytes = 2048;
  const int64_t width = problem.width;
  const int64_t row_bytes = problem.columns * width;
  if (row_bytes >= 8) return false;
  const int64_t block_rows = divide(kBlockBytes, row_bytes);
  const int64_t blocks = divide_up(problem.rows, block_rows);
  const auto shuffle = blocks >= Reordering::kShuffledTiles ? interleaving(problem, block_rows) : std::nullopt;
  if (!shuffle) return false;
  parallel_for(blocks, 3 * kBlockBytes, [&](int64_t begin, int64_t end) {
    const Buffer<std::byte> gathered(kBlockBytes + Reordering::kReadOverhang);
    const Buffer<std::byte> shuffled(kBlockBytes + shuffle->write_overhang());
    for (int64_t row = begin * block_rows; row < end * block_rows; row += block_rows) {
      const int64_t rows = std::min(block_rows, problem.rows - row);
      std::byte* to = gathered.data();
      for (const ConcatProblem::Piece& piece : problem.pieces) {
        const int64_t bytes = piece.columns * width;
        const int64_t stride = piece.row_stride * width;
        copy_runs(to, bytes, static_cast<const std::byte*>(piece.data) + row * stride, stride, rows, bytes);
        to += block_rows * bytes;
      }
      (*shuffle)(gathered.data(), shuffled.data(), {});
      const int64_t stride = problem.out_row_stride * width;
      copy_runs(static_cast<std::byte*>(problem.out) + row * stride, stride, shuffled.data(), row_bytes, rows,
                row_bytes);
    }
  });
  return true;
}

}  // namespace

void run(const ConcatProblem& problem) {
  if (!concat_shuffling(problem) && !concat_overrunning(problem)) concat_runs(problem);
}

}  // namespace eaves::cpu::EAVES_TARGET
HWY_AFTER_NAMESPACE();
