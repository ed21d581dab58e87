#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "eaves/view.h"

namespace eaves {

struct Llama3Scaling {
  double factor;
  double low_freq_factor;
  double high_freq_factor;
  std::int64_t original_max_position_embeddings;
};

struct YarnScaling {
  double factor;
  std::int64_t original_max_position_embeddings;
  double beta_fast = 32;
  double beta_slow = 1;
  bool truncate = true;
  std::optional<double> attention_factor = std::nullopt;
  double mscale = 0;
  double mscale_all_dim = 0;
};

struct LongropeScaling {
  std::vector<double> short_factor;
  std::vector<double> long_factor;
  double factor;
  std::int64_t original_max_position_embeddings;
  std::optional<double> attention_factor = std::nullopt;
};

/// The inverse frequency of each rotating pair, and an amplitude that multiplies cos and sin.
class RopeFrequencies {
 public:
  explicit RopeFrequencies(int rotary_dim, double base = 10000);

  static RopeFrequencies from_values(std::span<const double> values, double amplitude = 1);
  static RopeFrequencies linear(int rotary_dim, double base, double factor);
  static RopeFrequencies dynamic(int rotary_dim, double base, double factor,
                                 std::int64_t max_position_embeddings, std::int64_t length);
  static RopeFrequencies llama3(int rotary_dim, double base, const Llama3Scaling& scaling);
  static RopeFrequencies yarn(int rotary_dim, double base, const YarnScaling& scaling);
  static RopeFrequencies longrope(int rotary_dim, double base, const LongropeScaling& scaling,
                                  std::int64_t length);
  static RopeFrequencies proportional(int head_dim, double base, double partial_rotary_factor,
                                      double factor = 1);

  /// The same frequencies for time, height and width positions, with so many pairs following each.
  [[nodiscard]] RopeFrequencies with_sections(std::array<int, 3> sections, bool interleaved = false) const;

  [[nodiscard]] std::span<const double> values() const { return values_; }
  [[nodiscard]] double amplitude() const { return amplitude_; }
  [[nodiscard]] int rotary_dim() const { return 2 * static_cast<int>(values_.size()); }
  [[nodiscard]] std::optional<std::array<int, 3>> sections() const { return sections_; }
  [[nodiscard]] bool sections_interleaved() const { return sections_interleaved_; }

  /// Writes cos and sin, each of shape positions.shape + (R/2,), less the leading 3 with sections.
  void table(const View& positions, const MutableView& cos, const MutableView& sin,
             const Context& context = {}) const;

 private:
  friend struct Phases;
  RopeFrequencies(std::vector<double> values, double amplitude);

  std::vector<double> values_;
  std::vector<std::uint64_t> turns_;
  std::vector<std::uint8_t> position_axes_;
  double amplitude_ = 1;
  std::optional<std::array<int, 3>> sections_;
  bool sections_interleaved_ = false;
};

}  // namespace eaves
