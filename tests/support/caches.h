#pragma once

#include <optional>
#include <string>

#include "support/case.h"

namespace eaves::test {

/// A (pages, page_size, H, D) cache, which is often stored head-major, and the scale of an fp8 one.
struct Cache {
  Array array;
  double scale = 1;
  std::optional<Scalar> option = std::nullopt;

  static Cache draw(Case& c, const std::string& name, DType type, DType data, const Shape& shape) {
    Cache cache{c.chance(0.7) ? c.in_out(name, type, shape)
                              : c.in_out(name + ", head-major", type, {shape[0], shape[2], shape[1], shape[3]})
                                    .permuted({0, 2, 1, 3})};
    if (type != data && c.chance(0.8)) {
      cache.scale = rounded(compute_type(data), c.pick({0.004, 0.3, 0.5, 1.7}));
      cache.option = c.scalar(name + " scale", compute_type(data), cache.scale);
    }
    return cache;
  }
};

/// The types of a k and a v cache, which are mostly alike.
inline std::pair<DType, DType> draw_cache_types(Case& c, DType data) {
  const auto draw = [&] { return c.chance(0.6) ? data : c.pick(kFp8); };
  const DType k = draw();
  return {k, c.chance(0.85) ? k : draw()};
}

}  // namespace eaves::test
