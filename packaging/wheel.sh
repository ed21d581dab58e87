#!/usr/bin/env bash
# Usage: wheel.sh [PYTHON [FOLDER]]
# Builds a manylinux wheel for that Python into FOLDER, or dist/. It needs micromamba, and nvcc unless
# CUDAARCHS is empty.
set -euo pipefail
cd "$(dirname "$0")/.."

# sm_86 runs sm_80's code. A GPU that is not listed compiles sm_90's PTX at its first call.
architectures=${CUDAARCHS-80-real;89-real;90;100-real;120-real}
build=$PWD/build/manylinux
platform=manylinux_2_28_x86_64

# This compiler links against glibc 2.28, whichever the machine has.
if [[ ! -d $build/toolchain ]]; then
  micromamba create --yes --quiet --prefix "$build/toolchain" --override-channels --channel conda-forge \
    gxx_linux-64=13 sysroot_linux-64=2.28
fi
export CXX=$build/toolchain/bin/x86_64-conda-linux-gnu-g++
export CUDAHOSTCXX=$CXX

"${1:-python3}" -m venv --clear "$build/venv"
export PATH=$build/venv/bin:$PATH
pip install --quiet auditwheel patchelf cmake ninja nanobind scikit-build-core

rm -rf "$build/licensed" "$build/raw"
mapfile -t headers < <(grep --only-matching --perl-regexp 'CONDA \K\S+=\S+' cmake/Dependencies.cmake)
micromamba create --yes --quiet --no-deps --prefix "$build/licensed" --override-channels --channel conda-forge \
  "${headers[@]}" ld_impl_linux-64
python packaging/licenses.py "$build/licensed" "$build/licenses"

pip wheel --no-deps --no-build-isolation --wheel-dir "$build/raw" . \
  --config-settings build-dir="$build/cmake" \
  --config-settings cmake.define.CMAKE_PROJECT_eaves_INCLUDE="$PWD/packaging/manylinux.cmake" \
  --config-settings cmake.define.EAVES_LICENSES="$build/licenses" \
  --config-settings cmake.define.EAVES_CUDA="$([[ -n $architectures ]] && echo ON || echo OFF)" \
  --config-settings cmake.define.CMAKE_CUDA_ARCHITECTURES="$architectures"
auditwheel repair --plat "$platform" --only-plat --wheel-dir "${2:-dist}" "$build"/raw/*.whl
