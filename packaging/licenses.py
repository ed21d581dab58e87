"""Gathers the licence texts of what the wheel holds from others, out of their own packages."""

import argparse
import json
import shutil
from importlib.metadata import distribution
from pathlib import Path

# For each text, a conda package and its file. GCC's packages have only their exception to the GPL.
FROM_CONDA = {
    "Highway": ("libhwy", "LICENSE"),
    "DLPack": ("dlpack", "LICENSE"),
    "GPL-3.0": ("ld_impl_linux-64", "COPYING3"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", type=Path, help="a conda environment with those packages")
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    args.folder.mkdir(exist_ok=True)

    for name, (package, file) in FROM_CONDA.items():
        (record,) = (args.prefix / "conda-meta").glob(f"{package}-[0-9]*.json")
        extracted = Path(json.loads(record.read_bytes())["extracted_package_dir"])
        shutil.copy(extracted / "info/licenses" / file, args.folder / name)

    nanobind = {file.name: Path(file.locate()) for file in distribution("nanobind").files or []}
    shutil.copy(nanobind["LICENSE"], args.folder / "nanobind")
    first_comment, end, _ = nanobind["robin_map.h"].read_bytes().partition(b"*/\n")
    (args.folder / "robin-map").write_bytes(first_comment + end)


if __name__ == "__main__":
    main()
