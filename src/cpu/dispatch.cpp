// Chooses the instruction set, once, and sends each problem to the kernels built for it.

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <string>

#include "cpu/backend.h"
#include "cpu/float_mode.h"
#include "eaves/error.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace eaves::cpu {
namespace {

enum class Isa : std::uint8_t { baseline, avx2, avx512 };

constexpr std::array<std::string_view, 3> kX86Names = {"sse2", "avx2", "avx512"};

[[gnu::noinline]] Isa widest_supported() {
#ifdef __x86_64__
  // Not every compiler's __builtin_cpu_supports knows F16C.
  unsigned ignored = 0;
  unsigned features = 0;
  __get_cpuid(1, &ignored, &ignored, &features, &ignored);
  __builtin_cpu_init();
  const bool avx2 = (features & bit_F16C) != 0 && __builtin_cpu_supports("avx2") &&
                    __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi") &&
                    __builtin_cpu_supports("bmi2");
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512cd") &&
                      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512bw");
  if (avx2) return avx512 ? Isa::avx512 : Isa::avx2;
#endif
  return Isa::baseline;
}

[[gnu::noinline]] Isa widest_allowed() {
  const char* cap = std::getenv("EAVES_ISA");  // NOLINT(concurrency-mt-unsafe): eaves never sets one
  if (cap == nullptr || *cap == '\0') return Isa::avx512;
  const auto* found = std::ranges::find(kX86Names, cap);
  if (found == kX86Names.end()) {
    throw ValueError("EAVES_ISA: expected sse2, avx2 or avx512, got \"" + std::string(cap) + '"');
  }
  return static_cast<Isa>(found - kX86Names.begin());
}

[[gnu::always_inline]] inline Isa chosen() {
  static const Isa isa = std::min(widest_supported(), widest_allowed());
  return isa;
}

}  // namespace

std::string_view instruction_set() {
  [[maybe_unused]] const Isa isa = chosen();
#ifdef __x86_64__
  return kX86Names[static_cast<std::size_t>(isa)];
#elif defined(__aarch64__)
  return "neon";
#else
  return "portable";
#endif
}

#ifdef __x86_64__
#define EAVES_WIDER(isa) isa
#else
#define EAVES_WIDER(isa) baseline
#endif

// clang-format off
#define EAVES_DISPATCH(Problem)                                      \
  namespace baseline { void run(const Problem& problem); }           \
  namespace avx2 { void run(const Problem& problem); }               \
  namespace avx512 { void run(const Problem& problem); }             \
  void run(const Problem& problem) {                                 \
    const DefaultFloatMode mode;                                     \
    switch (chosen()) {                                              \
      case Isa::baseline: baseline::run(problem); break;             \
      case Isa::avx2: EAVES_WIDER(avx2)::run(problem); break;        \
      case Isa::avx512: EAVES_WIDER(avx512)::run(problem); break;    \
    }                                                                \
  }
// clang-format on

EAVES_PROBLEMS(EAVES_DISPATCH)

}  // namespace eaves::cpu
