#pragma once

#include <cstdint>
#include <optional>

#include "eaves/rope_frequencies.h"
#include "eaves/view.h"

namespace eaves {

/// The axes of q and k: batch, heads, sequence and head size; `thd` is for packed tokens.
enum class RopeLayout : std::uint8_t { bhsd, bshd, thd };

struct RopeOptions {
  /// Rows of the tables to look up, as (S,) or (1 or B, S).
  std::optional<View> positions = std::nullopt;
  /// How many leading features rotate; by default all.
  std::optional<std::int64_t> rotary_dim = std::nullopt;
  /// Pairs neighbours, rather than feature i with i + R/2.
  bool interleaved = false;
  /// Negates sin, which gives the gradient.
  bool backward = false;
};

/// Rotates q, and k if given, by tables of R/2 columns. An output may be its own input.
void rope(const View& q, const std::optional<View>& k, const View& cos, const View& sin, RopeLayout layout,
          const MutableView& q_out, const std::optional<MutableView>& k_out, const RopeOptions& options = {},
          const Context& context = {});

struct RopeAtOptions {
  bool interleaved = false;
  bool backward = false;
};

/// Rotates q, and k if given, by angles formed in the kernel, which are exact at every position.
void rope_at(const View& q, const std::optional<View>& k, const RopeFrequencies& frequencies,
             const View& positions, RopeLayout layout, const MutableView& q_out,
             const std::optional<MutableView>& k_out, const RopeAtOptions& options = {},
             const Context& context = {});

struct AppendKvOptions {
  /// An fp8 cache stores value / scale. Other caches take no scale.
  std::optional<Scalar> k_scale = std::nullopt;
  std::optional<Scalar> v_scale = std::nullopt;
};

/// Stores token t of k and v, (T, H, D), at slots[t] of caches of (pages, page_size, H, D).
void append_kv(const View& k, const View& v, const MutableView& k_cache, const MutableView& v_cache,
               const View& slots, const AppendKvOptions& options = {}, const Context& context = {});

struct RopeAppendOptions {
  bool interleaved = false;
  std::optional<Scalar> k_scale = std::nullopt;
  std::optional<Scalar> v_scale = std::nullopt;
};

/// rope_at and append_kv in one launch: q goes to q_out, and k straight into its cache.
void rope_append(const View& q, const View& k, const View& v, const RopeFrequencies& frequencies,
                 const View& positions, const MutableView& k_cache, const MutableView& v_cache,
                 const View& slots, const MutableView& q_out, const RopeAppendOptions& options = {},
                 const Context& context = {});

}  // namespace eaves
