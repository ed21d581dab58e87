"""Names the kernel instances that no emulated test launched, from the logs that ctest's runs leave in a build.

It fails where no instance of a `__global__` function was launched.
"""

import argparse
import re
import subprocess
import sys
from bisect import bisect_right
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
DEFINITION = re.compile(r"^\s*__global__\b[^{;]*?(\w+)\([^()]*\)\s*\{", re.MULTILINE)
ONE_PARAMETER = re.compile(r"(?:void )?eaves::cuda::(?:\w+::)*(\w+)\([^,()]*\)")


def kernel_names() -> set[str]:
    sources = (file for file in (ROOT / "src/cuda").rglob("*.cu*") if file.parent.name != "runtime")
    return {name for file in sources for name in DEFINITION.findall(file.read_text())}


def without_templates(symbol: str) -> str:
    shorter = re.sub(r"<[^<>]*>", "", symbol)
    return symbol if shorter == symbol else without_templates(shorter)


def functions(program: Path) -> list[tuple[int, int, str]]:
    """The first and last offset of each function in the loaded program, and its name."""
    table = subprocess.run(["nm", "--demangle", "--format=sysv", program], capture_output=True, check=True)
    rows = [line.rsplit("|", 6) for line in table.stdout.decode().splitlines() if line.count("|") >= 6]
    base = next(int(row[1], 16) for row in rows if row[0].strip() == "__executable_start")
    return [
        (int(start, 16) - base, int(start, 16) - base + int(size, 16), name.strip())
        for name, start, _, kind, size, _, _ in rows
        if kind.strip() == "FUNC" and size.strip()
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    tests = parser.parse_args().build / "tests"
    logs = (tests / "emulator").glob("*.launches")
    returns = sorted({int(line) for log in logs for line in log.read_text().split()})
    names = kernel_names()

    instances = []
    for start, end, symbol in functions(tests / "eaves_emulated_tests"):
        text = symbol.replace("(anonymous namespace)::", "")
        match = ONE_PARAMETER.fullmatch(without_templates(text))
        if match and match[1] in names:
            launched = bisect_right(returns, start) < bisect_right(returns, end)
            instances.append((match[1], re.sub(r"^void |eaves::(cuda::)?", "", text), launched))

    missed = sorted(text for _, text, launched in instances if not launched)
    for text in missed:
        print(f"not launched: {text}")
    print(f"The emulated tests launched {len(instances) - len(missed)} of {len(instances)} kernel instances")
    launched_names = {name for name, _, launched in instances if launched}
    for name in sorted(names - launched_names):
        print(f"error: no test launched any instance of {name}")
    return 0 if names == launched_names else 1


if __name__ == "__main__":
    sys.exit(main())
