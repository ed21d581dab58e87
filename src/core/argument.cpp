#include "core/argument.h"

#include <algorithm>
#include <vector>

#include "eaves/error.h"

namespace eaves {
namespace {

std::string list_of(Types types) {
  std::vector<DType> members;
  for (int code = 0; code <= static_cast<int>(DType::i8); ++code) {
    if (types.has(static_cast<DType>(code))) members.push_back(static_cast<DType>(code));
  }
  std::string list;
  for (const DType& type : members) {
    if (!list.empty()) list += &type == &members.back() ? " or " : ", ";
    spell(list, type);
  }
  return list;
}

std::string_view finding(Overlap overlap) {
  return overlap == Overlap::certain ? "memory that overlaps" : "strides too tangled to rule out an overlap";
}

}  // namespace

void spell(std::string& message, Name name) {
  message += name.word;
  if (name.index >= 0) message += text("[", name.index, "]");
}

void Argument::refuse(std::string_view expected, std::string_view got) const {
  throw ValueError(complaint(operation_, text(name_), expected, got));
}

void Argument::refuse_shape(std::string_view expected) const { refuse(expected, text("shape ", shape())); }

void Argument::refuse_rank(std::string_view qualifier, int expected) const {
  refuse_shape(text("have ", qualifier, expected, expected == 1 ? " axis" : " axes"));
}

void Argument::refuse_type(Types allowed) const {
  throw TypeError(complaint(operation_, text(name_), "have type " + list_of(allowed), name_of(type_)));
}

void Argument::require_broadcast_to(const Dims& target) const {
  bool fits = rank() <= target.size();
  for (int axis = -rank(); fits && axis < 0; ++axis) {
    fits = size(axis) == 1 || size(axis) == target[target.size() + axis];
  }
  if (!fits) refuse_shape(text("broadcast to shape ", target));
}

Target::Target(const Argument& argument) : Argument(argument) {
  const Overlap found = self_overlap(bytes());
  if (found != Overlap::none) {
    refuse("not overlap itself", text(finding(found), ": shape ", shape(), " with strides ", *bytes().strides));
  }
}

void Target::require_disjoint(const Argument& other, std::string_view expected) const {
  const Overlap found = overlap(bytes(), other.bytes());
  if (found != Overlap::none) refuse(text(expected, other.name()), finding(found));
}

void Target::require_apart_or_slice(const Argument& stack, int axis, int64_t slices) const {
  if (!bytes().range_meets(stack.bytes())) return;
  const int64_t step = stack.stride(axis) * stack.width();
  const auto distance = static_cast<int64_t>(reinterpret_cast<std::uintptr_t>(data()) -
                                             reinterpret_cast<std::uintptr_t>(stack.data()));
  const int64_t slice = step == 0 ? 0 : distance / step;
  const Dims slice_shape = without(stack.shape(), axis);
  const Dims slice_strides = without(*stack.bytes().strides, axis);
  const bool is_slice = slice >= 0 && slice < slices && slice * step == distance &&
                        coincide(bytes(), Footprint(data(), stack.width(), slice_shape, slice_strides));
  if (is_slice && self_overlap(stack.bytes()) == Overlap::none) return;
  require_disjoint(stack, slices == 1 ? "either be exactly the first slice of or not overlap "
                                      : "either be exactly one slice of or not overlap ");
}

Dims without(const Dims& shape, int axis) {
  Dims rest;
  for (int other = 0; other < shape.size(); ++other) {
    if (other != axis) rest.push_back(shape[other]);
  }
  return rest;
}

Dims broadcast_shape(const Argument& a, const Argument& b, int ignored) {
  Dims shape;
  for (int axis = -std::max(a.rank(), b.rank()); axis < -ignored; ++axis) {
    if (a.size(axis) != b.size(axis) && a.size(axis) != 1 && b.size(axis) != 1) {
      b.refuse_shape(text(ignored > 0 ? "have batch axes that " : "", "broadcast against ", a.name(),
                          " of shape ", a.shape()));
    }
    shape.push_back(a.size(axis) == 1 ? b.size(axis) : a.size(axis));
  }
  return shape;
}

}  // namespace eaves
