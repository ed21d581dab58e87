#include "cpu/move/reorder.h"

#include <utility>

#include "cpu/simd/transpose.h"

HWY_BEFORE_NAMESPACE();
namespace eaves::cpu::EAVES_TARGET {
namespace {

using Tables = Reordering::Tables;
using Reorder = void (*)(const Tables&, const std::byte*, std::byte*, LineFetcher);

constexpr int64_t kWindow = 16;

template <class U, int Rows>
void split_channels(const Tables& tables, const std::byte* from, std::byte* to, LineFetcher fetcher) {
  const int64_t pitch = tables.extent.columns * kBytes<U>;
  for (const std::uint16_t plane : tables.planes) {
    for (int64_t at = (pitch - 1) / kLanes<std::uint8_t> * kLanes<std::uint8_t>; at >= 0;
         at -= kLanes<std::uint8_t>) {
      fetcher.advance(Rows * kLanes<std::uint8_t>);
      deinterleave<U, Rows>(from + plane + Rows * at, to + at, pitch);
    }
    to += Rows * pitch;
  }
}

template <class U, int Columns>
void join_channels(const Tables& tables, const std::byte* from, std::byte* to, LineFetcher fetcher) {
  const int64_t bytes = tables.extent.rows * kBytes<U>;
  const std::uint16_t* sources = tables.sources.data();
  for (const std::uint16_t plane : tables.planes) {
    for (int64_t at = 0; at < bytes; at += kLanes<std::uint8_t>) {
      fetcher.advance(Columns * kLanes<std::uint8_t>);
      interleave<U, Columns>([&](int i) { return from + plane + sources[i] + at; }, to + Columns * at);
    }
    to += Columns * bytes;
  }
}

template <int64_t Bytes>
void gather(const Tables& tables, const std::byte* from, std::byte* to, LineFetcher fetcher) {
  const int64_t element = Bytes <= 2 ? Bytes : tables.element;
  const std::uint16_t* sources = tables.sources.data();
  const int64_t count = std::ssize(tables.sources);
  constexpr int kBatch = Bytes <= 16 ? 16 : 4;
  int64_t i = 0;
  for (; i + kBatch <= count; i += kBatch) {
    fetcher.advance(kBatch * element);
    HWY_UNROLL(16)
    for (int k = 0; k < kBatch; ++k, to += element) move_bytes<Bytes>(to, from + sources[i + k]);
  }
  for (; i < count; ++i, to += element) move_bytes<Bytes>(to, from + sources[i]);
}

/// The mean output of a register tile, some of which overhang the plane.
template <class U>
int64_t bytes_per_step(Extent plane, Extent step) {
  return divide_up(plane.rows * plane.columns * kBytes<U>,
                   divide_up(plane.rows, step.rows) * divide_up(plane.columns, step.columns));
}

/// Whole vectors out, `Rows` rows at a time. The last columns go first, as they overhang the next row.
template <class U, int Rows>
void transpose_wide(const Tables& tables, const std::byte* from, std::byte* to, LineFetcher fetcher) {
  const Extent extent = tables.extent;
  const int64_t pitch = extent.columns * kBytes<U>;
  const int64_t share = bytes_per_step<U>(extent, {Rows, kLanes<U>});
  for (const std::uint16_t plane : tables.planes) {
    for (int64_t row = 0; row < extent.rows; row += Rows) {
      const std::byte* source = from + plane + row * kBytes<U>;
      for (int64_t column = (extent.columns - 1) / kLanes<U> * kLanes<U>; column >= 0; column -= kLanes<U>) {
        const std::uint16_t* sources = tables.sources.data() + column;
        std::byte* target = to + row * pitch + column * kBytes<U>;
        fetcher.advance(share);
        transpose_tall<U, Rows>([&](int i) { return source + sources[i]; },
                                [&](int i) { return target + i * pitch; });
      }
    }
    to += extent.rows * pitch;
  }
}

/// Whole vectors in and 16 bytes out, for few columns.
template <class U>
void transpose_narrow(const Tables& tables, const std::byte* from, std::byte* to, LineFetcher fetcher) {
  const Extent extent = tables.extent;
  const int64_t pitch = extent.columns * kBytes<U>;
  const int64_t share = bytes_per_step<U>(extent, {kLanes<U>, kSquare<U>});
  for (const std::uint16_t plane : tables.planes) {
    for (int64_t row = 0; row < extent.rows; row += kLanes<U>) {
      const std::byte* source = from + plane + row * kBytes<U>;
      for (int64_t column = (extent.columns - 1) / kSquare<U> * kSquare<U>; column >= 0; column -= kSquare<U>) {
        const std::uint16_t* sources = tables.sources.data() + column;
        std::byte* target = to + row * pitch + column * kBytes<U>;
        fetcher.advance(share);
        transpose_flat<U>([=](int i) { return source + sources[i]; }, target, pitch);
      }
    }
    to += extent.rows * pitch;
  }
}

/// Each 16 bytes of output are picked out of a few 16-byte windows of the input.
void shuffle_windows(const Tables& tables, const std::byte* from, std::byte* to, LineFetcher fetcher) {
  const Tag<std::uint8_t> d;
  constexpr int64_t kBlocks = kLanes<std::uint8_t> / kWindow;
  const std::uint16_t* sources = tables.sources.data();
  const std::uint16_t* end = sources + tables.sources.size();
  const Reordering::Picks* picks = tables.picks.data();
  const int64_t windows = tables.windows;
  for (; sources != end; to += kLanes<std::uint8_t>) {
    fetcher.advance(kLanes<std::uint8_t>);
    auto bytes = hn::Zero(d);
    for (int64_t window = 0; window < windows; ++window, sources += kBlocks, ++picks) {
      const auto loaded = load_blocks(d, 0, [&](int byte) { return from + sources[byte / kWindow]; });
      bytes = hn::Or(bytes, hn::TableLookupBytesOr0(loaded, hn::Load(d, picks->index)));
    }
    detail::store_lanes(bytes, d, to, Whole{});
  }
}

/// Turns a table of elements into one of windows, unless moving the elements one by one is faster.
bool plan_windows(Tables& tables) {
  // SSE2 has no byte shuffle.
  const int64_t most = HWY_TARGET == HWY_SSE2 ? 0 : 12 / tables.element;
  constexpr int64_t kBlocks = kLanes<std::uint8_t> / kWindow;
  constexpr std::uint8_t kNothing = 0x80;
  constexpr int kDone = std::numeric_limits<int>::max();
  const int64_t bytes = std::ssize(tables.sources) * tables.element;
  const int64_t vectors = divide_up(bytes, kLanes<std::uint8_t>);
  Reordering::Picks nothing;
  std::ranges::fill(nothing.index, kNothing);
  for (int64_t windows = 1; windows <= most; ++windows) {
    std::vector<std::uint16_t> sources(vectors * windows * kBlocks);
    std::vector<Reordering::Picks> picks(vectors * windows, nothing);
    int64_t needed = 0;
    for (int64_t block = 0; block * kWindow < bytes && needed <= windows; ++block) {
      std::array<int, kWindow> wanted;
      for (int64_t i = 0, at = block * kWindow; i < kWindow; ++i, ++at) {
        const int64_t element = divide(at, tables.element);
        wanted[i] =
            at < bytes ? static_cast<int>(tables.sources[element] + at - element * tables.element) : kDone;
      }
      needed = 0;
      for (int start = 0; (start = std::ranges::min(wanted)) != kDone && ++needed <= windows;) {
        const int64_t slot = (block / kBlocks * windows + needed - 1) * kBlocks + block % kBlocks;
        sources[slot] = static_cast<std::uint16_t>(start);
        for (int64_t i = 0; i < kWindow; ++i) {
          if (wanted[i] - start < kWindow)
            picks[slot / kBlocks].index[slot % kBlocks * kWindow + i] =
                static_cast<std::uint8_t>(std::exchange(wanted[i], kDone) - start);
        }
      }
    }
    if (needed > windows) continue;
    tables.windows = windows;
    tables.sources = std::move(sources);
    tables.picks = std::move(picks);
    return true;
  }
  return false;
}

/// The input's offset of each position along some of the axes, in output order.
std::vector<std::uint16_t> offsets_along(const Axes<1>& axes, int first_axis, int end_axis) {
  std::vector<std::uint16_t> table{0};
  for (int axis = end_axis - 1; axis >= first_axis; --axis) {
    const std::size_t inner = table.size();
    table.resize(inner * axes.size[axis]);
    for (std::size_t i = inner; i < table.size(); ++i) table[i] = table[i - inner] + axes.stride[0][axis];
  }
  return table;
}

Extent plane_of(const TileLayout& layout) {
  Extent extent{layout.axes.size[layout.fastest], 1};
  for (int axis = layout.fastest + 1; axis < layout.axes.rank; ++axis) extent.columns *= layout.axes.size[axis];
  return extent;
}

/// The register tiles that cover a plane, if they are a vector long along its columns or along its rows.
std::pair<int64_t, int64_t> register_tiles(Extent plane, int64_t element) {
  const auto blocks = [&](int64_t count, int64_t bytes) { return divide_up(count * element, bytes); };
  return {blocks(plane.rows, kWindow) * blocks(plane.columns, kLanes<std::uint8_t>),
          blocks(plane.rows, kLanes<std::uint8_t>) * blocks(plane.columns, kWindow)};
}

template <class U>
Reorder choose_transposition(const Tables& tables) {
  const auto [rows, columns] = tables.extent;
  if constexpr (sizeof(U) < 8) {
    constexpr std::array<Reorder, 3> kSplit = {split_channels<U, 2>, split_channels<U, 3>,
                                               split_channels<U, 4>};
    constexpr std::array<Reorder, 3> kJoin = {join_channels<U, 2>, join_channels<U, 3>, join_channels<U, 4>};
    if (columns >= 2 && columns <= 4) return kJoin[columns - 2];
    bool splits = rows >= 2 && rows <= 4;
    for (int64_t i = 0; splits && i < columns; ++i) splits = tables.sources[i] == i * rows * kBytes<U>;
    if (splits) return kSplit[rows - 2];
  }
  const auto [wide, narrow] = register_tiles(tables.extent, kBytes<U>);
  if (columns < kLanes<U> && narrow < wide) return transpose_narrow<U>;
  constexpr int kFew = std::min(4, kSquare<U>);
  constexpr int kSome = std::min(8, kSquare<U>);
  if (rows <= kFew) return transpose_wide<U, kFew>;
  return rows <= kSome ? transpose_wide<U, kSome> : transpose_wide<U, kSquare<U>>;
}

}  // namespace

bool Reordering::transposes(const TileLayout& layout) {
  if (!is_lane(layout.element)) return false;
  // A register tile takes about as long as moving two vectors' lanes one by one.
  const Extent plane = plane_of(layout);
  const auto [wide, narrow] = register_tiles(plane, layout.element);
  const int64_t lanes = kLanes<std::uint8_t> / layout.element;
  return plane.rows * plane.columns >= std::min(wide, narrow) * 2 * lanes;
}

std::optional<Reordering> Reordering::shuffling(std::vector<std::uint16_t> sources, int64_t element) {
  Reordering reordering;
  reordering.tables_.element = element;
  reordering.tables_.sources = std::move(sources);
  reordering.kernel_ = shuffle_windows;
  if (!plan_windows(reordering.tables_)) return std::nullopt;
  return reordering;
}

Reordering::Reordering(const TileLayout& layout, int64_t tiles) {
  tables_.element = layout.element;
  if (transposes(layout)) {
    tables_.planes = offsets_along(layout.axes, 0, layout.fastest);
    tables_.sources = offsets_along(layout.axes, layout.fastest + 1, layout.axes.rank);
    tables_.sources.resize(tables_.sources.size() + kLineBytes);
    tables_.extent = plane_of(layout);
    with_width(layout.element,
               [&]<class U>(std::type_identity<U>) { kernel_ = choose_transposition<U>(tables_); });
    return;
  }
  tables_.sources = offsets_along(layout.axes, 0, layout.axes.rank);
  if (tiles >= kShuffledTiles && plan_windows(tables_)) {
    kernel_ = shuffle_windows;
    return;
  }
  static constexpr std::array kByLog2 = {gather<1>,  gather<2>,  gather<4>,  gather<8>,
                                         gather<16>, gather<32>, gather<64>, gather<128>};
  kernel_ = kByLog2[std::bit_width(static_cast<unsigned>(layout.element - 1))];
}

}  // namespace eaves::cpu::EAVES_TARGET
HWY_AFTER_NAMESPACE();
