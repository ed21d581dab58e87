#pragma once

#ifdef __x86_64__
#include <xmmintrin.h>
#else
#include <cfenv>
#endif

namespace eaves::cpu {

/// While one lives, its thread rounds to nearest, keeps subnormals and traps nothing, whatever the program had
/// set. The mode is then put back, and the exception flags raised meanwhile stay raised.
class DefaultFloatMode {
 public:
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;

#ifdef __x86_64__
  // <cfenv> would also save and load the x87 state, which outlasts a short BLAS call.
  DefaultFloatMode() : saved_(_mm_getcsr()) {
    if (saved_ != entered()) _mm_setcsr(entered());
  }
  ~DefaultFloatMode() {
    if (saved_ != entered()) _mm_setcsr(saved_ | (_mm_getcsr() & _MM_EXCEPT_MASK));
  }

  /// Lowers the flags that were raised meanwhile.
  void forget_flags() const {
    if (_mm_getcsr() != entered()) _mm_setcsr(entered());
  }

 private:
  [[nodiscard]] unsigned entered() const { return _MM_MASK_MASK | (saved_ & _MM_EXCEPT_MASK); }

  unsigned saved_;
#else
  DefaultFloatMode() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatMode() { std::feupdateenv(&saved_); }

  void forget_flags() const { std::feclearexcept(FE_ALL_EXCEPT); }

 private:
  std::fenv_t saved_;
#endif
};

}  // namespace eaves::cpu
