#pragma once

// The folders of src/cpu are compiled once per instruction set, as one unit, into the namespace EAVES_TARGET.
// The compiler's flags stay the same: only code between HWY_BEFORE_NAMESPACE and HWY_AFTER_NAMESPACE
// gets the wider instructions. Inline functions that the linker shares, the standard library's among
// them, therefore stay at the baseline, as long as nothing is included between those two.

#ifdef EAVES_FOR_AVX512
#define EAVES_TARGET avx512
#define HWY_BASELINE_TARGETS HWY_AVX3
#elif defined(EAVES_FOR_AVX2)
#define EAVES_TARGET avx2
#define HWY_BASELINE_TARGETS HWY_AVX2
#else
#define EAVES_TARGET baseline
#ifdef __x86_64__
#define HWY_BASELINE_TARGETS HWY_SSE2
#endif
#endif

#define HWY_COMPILE_ONLY_STATIC
#define HWY_DISABLE_PCLMUL_AES
// The kernels keep vectors in arrays, which needs a size known at compile time.
#define HWY_DISABLED_TARGETS (HWY_ALL_SVE | HWY_RVV)
// Highway's assertions call into libhwy, which is not linked.
#define HWY_IS_DEBUG_BUILD 0

#include <hwy/highway.h>
