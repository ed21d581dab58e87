"""Runs clang-tidy once on each source file of a build, which clang-tidy alone cannot do for nvcc's commands."""

import argparse
import json
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
EMULATOR = ROOT / "tests/emulator"
CPU_KERNELS = "_avx512.cpp"  # the generated units of one instruction set include them all
CUDA_FLAGS = ["-x", "cuda", "--cuda-host-only", "-nocudalib", "-Wno-unknown-cuda-version"]


def preprocessor_flags(command: str) -> list[str]:
    words = shlex.split(command.replace("-isystem=", "-isystem").replace("-isystem ", "-isystem"))
    return [word for word in words if word.startswith(("-I", "-D", "-isystem", "-fopenmp"))]


def flags_by_file(build: Path) -> dict[Path, list[str]]:
    """A kernel is read as the emulator compiles it, which is quicker; what that leaves out is read as CUDA."""
    as_host: dict[Path, list[str]] = {}
    as_cuda: dict[Path, list[str]] = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        file, flags = Path(entry["file"]), preprocessor_flags(entry["command"])
        ours = (
            file.is_relative_to(ROOT) and not file.is_relative_to(build) and "site-packages" not in file.parts
        )
        if not ours and not file.name.endswith(CPU_KERNELS):
            continue
        if " -x cu " in entry["command"]:
            as_cuda[file] = CUDA_FLAGS + flags
        else:
            as_host[file] = ["-x", "c++", *flags]
    if runtime := as_cuda.get(ROOT / "src/cuda/runtime/runtime.cu"):
        for twin in EMULATOR.rglob("*.cuh"):
            as_cuda[ROOT / "src" / twin.relative_to(EMULATOR)] = runtime
    # No build with CUDA compiles this one.
    as_host[ROOT / "src/cuda/runtime/absent.cpp"] = [f"-I{ROOT}/include", f"-I{ROOT}/src"]
    return as_cuda | as_host


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("--only", default="", help="a part of the paths to check")
    parser.add_argument("--clang-tidy", default="clang-tidy-22")
    parser.add_argument("--jobs", type=int, default=1)
    args = parser.parse_args()
    flags = flags_by_file(args.build.resolve())
    files = [file for file in flags if args.only in str(file)]

    def passes(file: Path) -> bool:
        command = [args.clang_tidy, "--quiet", str(file), "--", "-std=c++20", *flags[file]]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode != 0:
            print(result.stdout or result.stderr, flush=True)
        return result.returncode == 0

    with ThreadPoolExecutor(args.jobs) as pool:
        passed = sum(pool.map(passes, files))
    print(f"clang-tidy: {passed} of {len(files)} files are clean")
    return 0 if files and passed == len(files) else 1


if __name__ == "__main__":
    sys.exit(main())
