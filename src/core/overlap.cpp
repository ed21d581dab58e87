#include "core/overlap.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>
#include <numeric>
#include <span>

namespace eaves {
namespace {

using std::int64_t;

/// Some milliseconds of search. Slices of one array take a few steps.
constexpr int kSearchSteps = 1 << 18;

/// step * i for any i from 0 to `last`.
struct Term {
  int64_t step;
  int64_t last;
};

/// Terms in order of rising step.
class Terms {
 public:
  void insert(Term term) {
    if (term.step == 0 || term.last == 0) return;
    std::size_t place = count_++;
    for (; place > 0 && terms_[place - 1].step > term.step; --place) terms_[place] = terms_[place - 1];
    terms_[place] = term;
  }

  void insert_axes(const Footprint& array, int64_t scale) {
    for (int axis = 0; axis < array.shape->size(); ++axis) {
      const int64_t last = (*array.shape)[axis] - 1;
      if (last > 0) insert({.step = std::abs((*array.strides)[axis]) * scale, .last = last});
    }
  }

  [[nodiscard]] std::span<Term> all() { return {terms_.data(), count_}; }

 private:
  std::array<Term, (2 * kMaxRank) + 1> terms_;
  std::size_t count_ = 0;
};

/// For numbers that are not negative. Before Ice Lake, x86 divides in 32 bits three times as fast as in 64.
int64_t quotient(int64_t dividend, int64_t divisor) {
  if (std::max(dividend, divisor) > UINT32_MAX) return dividend / divisor;
  return static_cast<std::uint32_t>(dividend) / static_cast<std::uint32_t>(divisor);
}

/// Folds each term into a smaller one that fills the gaps between its values, where there is one.
std::span<Term> fold(std::span<Term> terms) {
  std::size_t kept = 0;
  for (const Term term : terms) {
    const auto smaller = terms.first(kept);
    const auto filler = std::ranges::find_if(smaller, [&](Term other) {
      return term.step <= other.step * (other.last + 1) &&
             quotient(term.step, other.step) * other.step == term.step;
    });
    if (filler == smaller.end()) {
      terms[kept++] = term;
    } else {
      filler->last += quotient(term.step, filler->step) * term.last;
    }
  }
  return terms.first(kept);
}

int64_t reach_of(std::span<const Term> terms) {
  int64_t reach = 0;
  for (const Term term : terms) reach += term.step * term.last;
  return reach;
}

/// The large terms only make multiples of their common divisor: the small ones must make the remainder.
bool remainders_fit(std::span<const Term> terms, int64_t reach, int64_t target) {
  int64_t divisor = 0;
  for (const Term term : terms | std::views::reverse) {
    divisor = std::gcd(divisor, term.step);
    reach -= term.step * term.last;
    if (target % divisor > reach) return false;
  }
  return true;
}

/// Whether the terms can sum to the target, trying each useful value of the largest.
Overlap search(std::span<const Term> terms, int64_t target, int& steps_left) {
  const int64_t reach = reach_of(terms);
  if (target < 0 || target > reach) return Overlap::none;
  if (target == 0) return Overlap::certain;
  const Term top = terms.back();
  const int64_t rest = reach - (top.step * top.last);
  // Divisors are slow to find, and prune only where the largest term has many useful values.
  if (rest / 4 > top.step && !remainders_fit(terms, reach, target)) return Overlap::none;
  for (int64_t i = std::min(top.last, quotient(target, top.step)); i >= 0 && target - (i * top.step) <= rest;
       --i) {
    if (--steps_left < 0) return Overlap::undecided;
    const Overlap found = search(terms.first(terms.size() - 1), target - (i * top.step), steps_left);
    if (found != Overlap::none) return found;
  }
  return Overlap::none;
}

/// Whether every axis steps over all that follow it, as in a C-contiguous array or a slice of one.
bool is_nested(const Footprint& array) {
  int64_t reach = 0;
  for (int axis = array.shape->size() - 1; axis >= 0; --axis) {
    const int64_t last = (*array.shape)[axis] - 1;
    if (last == 0) continue;
    const int64_t step = std::abs((*array.strides)[axis]);
    if (step <= reach) return false;
    reach += step * last;
  }
  return true;
}

}  // namespace

Overlap overlap(const Footprint& a, const Footprint& b) {
  if (!a.range_meets(b)) return Overlap::none;
  // A shared unit lies some way above the first of a and some way below the last of b. With one type and
  // aligned addresses, the unit is an element.
  const std::uintptr_t span = b.end - a.begin;
  const int shift = std::countr_zero(span | static_cast<unsigned>(a.width) | static_cast<unsigned>(b.width));
  Terms terms;
  terms.insert_axes(a, a.width >> shift);
  terms.insert_axes(b, b.width >> shift);
  terms.insert({.step = 1, .last = ((a.width + b.width) >> shift) - 2});
  int steps_left = kSearchSteps;
  return search(fold(terms.all()), static_cast<int64_t>(span >> shift) - 1, steps_left);
}

Overlap self_overlap(const Footprint& array) {
  if (array.empty() || is_nested(array)) return Overlap::none;
  for (int axis = 0; axis < array.shape->size(); ++axis) {
    if ((*array.shape)[axis] > 1 && (*array.strides)[axis] == 0) return Overlap::certain;
  }
  Terms sorted;
  sorted.insert_axes(array, 1);
  const std::span<const Term> axes = sorted.all();
  int steps_left = kSearchSteps;
  // Two indices differ by 1 or more on their largest differing axis, and either way on the smaller ones.
  for (std::size_t top = 1; top < axes.size(); ++top) {
    const int64_t target = reach_of(axes.first(top)) - axes[top].step;
    if (target < 0) continue;
    Terms terms;
    for (const Term term : axes.first(top)) terms.insert({.step = term.step, .last = 2 * term.last});
    terms.insert({.step = axes[top].step, .last = axes[top].last - 1});
    const Overlap found = search(fold(terms.all()), target, steps_left);
    if (found != Overlap::none) return found;
  }
  return Overlap::none;
}

bool coincide(const Footprint& a, const Footprint& b) {
  if (a.begin != b.begin || a.width != b.width || *a.shape != *b.shape) return false;
  for (int axis = 0; axis < a.shape->size(); ++axis) {
    if ((*a.shape)[axis] > 1 && (*a.strides)[axis] != (*b.strides)[axis]) return false;
  }
  return true;
}

}  // namespace eaves
