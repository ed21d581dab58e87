#pragma once

#include <optional>
#include <span>
#include <vector>

#include "cpu/engine/grid.h"

HWY_BEFORE_NAMESPACE();
namespace eaves::cpu::EAVES_TARGET {

/// A dense tile of at most 64 KiB: its axes in the output's order, with the input's strides in bytes.
struct TileLayout {
  Axes<1> axes;
  /// The axis along which the input is dense.
  int fastest;
  /// In bytes, at most 128.
  int64_t element;
};

/// Whether an element of so many bytes can be a vector's lane.
inline bool is_lane(int64_t element) {
  return element <= 8 && std::has_single_bit(static_cast<unsigned>(element));
}

/// Brings lines of both arrays to L2 in step with a reordering, so that memory is busy meanwhile.
class LineFetcher {
 public:
  /// A line of each array, as offsets.
  struct Lines {
    int64_t out;
    int64_t in;
  };

  LineFetcher() = default;
  LineFetcher(std::span<const Lines> lines, const std::byte* out, const std::byte* in)
      : next_(lines.data()), end_(lines.data() + lines.size()), out_(out), in_(in) {}

  /// Keeps pace with so many bytes of output.
  HWY_INLINE void advance(int64_t bytes) {
    for (due_ += bytes; due_ >= kLineBytes && next_ != end_; due_ -= kLineBytes, ++next_) {
      prefetch_to_l2(out_ + next_->out);
      prefetch_to_l2(in_ + next_->in);
    }
  }

 private:
  const Lines* next_ = nullptr;
  const Lines* end_ = nullptr;
  const std::byte* out_ = nullptr;
  const std::byte* in_ = nullptr;
  int64_t due_ = 0;
};

/// Takes dense tiles from the input's order to the output's. Loads and stores overhang
/// freely, but stores only onto what is written later.
class Reordering {
 public:
  static constexpr int64_t kReadOverhang = 256;
  /// Planning byte shuffles takes as long as running them on some thirty tiles.
  static constexpr int64_t kShuffledTiles = 64;

  /// Whether the tile is transposed in registers. Any other needs a table as large as itself.
  static bool transposes(const TileLayout& layout);

  /// `tiles` says how much preparation pays.
  Reordering(const TileLayout& layout, int64_t tiles);

  /// Byte shuffles that take each element of the output from its offset in `sources`, if few suffice.
  static std::optional<Reordering> shuffling(std::vector<std::uint16_t> sources, int64_t element);

  [[nodiscard]] int64_t write_overhang() const {
    return tables_.planes.empty() ? 2 * kLineBytes
                                  : kLineBytes * kLineBytes + 16 * tables_.extent.columns * tables_.element;
  }

  void operator()(const std::byte* from, std::byte* to, LineFetcher fetcher) const {
    kernel_(tables_, from, to, fetcher);
  }

  struct alignas(kLanes<std::uint8_t>) Picks {
    std::uint8_t index[kLanes<std::uint8_t>];
  };

  /// A transposed tile is (plane, row, column), with the input dense along the rows.
  struct Tables {
    int64_t element = 0;
    Extent extent{};
    /// Offsets in the input: of each plane, and of each column, element or window.
    std::vector<std::uint16_t> planes;
    std::vector<std::uint16_t> sources;
    /// Byte shuffles: how many windows make 16 bytes of output, and each window's 16 indices.
    int64_t windows = 0;
    std::vector<Picks> picks;
  };

 private:
  Reordering() = default;

  Tables tables_;
  void (*kernel_)(const Tables&, const std::byte*, std::byte*, LineFetcher) = nullptr;
};

}  // namespace eaves::cpu::EAVES_TARGET
HWY_AFTER_NAMESPACE();
