#pragma once

#include <vector>

#include "cpu/kernels/grid.h"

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

/// Takes tiles from the input's order to the output's, between two buffers. Loads and stores overhang
/// freely, but stores only onto what is written later.
class Reordering {
 public:
  static constexpr int64_t kReadOverhang = 256;

  /// Whether the tile is transposed in registers. Any other needs a table as large as itself.
  static bool transposes(const TileLayout& layout);

  /// `tiles` says how much preparation pays.
  Reordering(const TileLayout& layout, int64_t tiles);

  [[nodiscard]] int64_t write_overhang() const {
    return kLineBytes * kLineBytes + 16 * tables_.extent.columns * tables_.element;
  }

  void operator()(const std::byte* from, std::byte* to) const { kernel_(tables_, from, to); }

  /// A transposed tile is (plane, row, column), with the input dense along the rows.
  struct Tables {
    int64_t element = 0;
    Extent extent{};
    /// Offsets in the input: of each plane, and of each column, element or window.
    std::vector<std::uint16_t> planes;
    std::vector<std::uint16_t> sources;
    /// Byte shuffles: how many windows make 16 bytes of output, and each window's 16 indices.
    int64_t windows = 0;
    std::vector<std::uint8_t> picks;
  };

 private:
  Tables tables_;
  void (*kernel_)(const Tables&, const std::byte*, std::byte*) = nullptr;
};

}  // namespace eaves::cpu::EAVES_TARGET
HWY_AFTER_NAMESPACE();
