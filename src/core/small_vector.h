#pragma once

#include <array>
#include <cstddef>
#include <memory_resource>
#include <vector>

namespace eaves {

/// Room for `capacity` items, which is on the stack if that is at most `Inline`.
template <class T, std::size_t Inline>
class SmallVector {
 public:
  explicit SmallVector(std::size_t capacity) { items_.reserve(capacity); }

  std::pmr::vector<T>& operator*() { return items_; }
  std::pmr::vector<T>* operator->() { return &items_; }

 private:
  alignas(T) std::array<std::byte, Inline * sizeof(T)> room_;
  std::pmr::monotonic_buffer_resource resource_{room_.data(), room_.size(), std::pmr::new_delete_resource()};
  std::pmr::vector<T> items_{&resource_};
};

}  // namespace eaves
