"""Imports the wheel and PyTorch in the order given, and checks that they share one OpenMP."""

import importlib
import sys
from pathlib import Path

modules = {name: importlib.import_module(name) for name in sys.argv[1:]}
eaves, torch = modules["eaves"], modules["torch"]
assert (Path(eaves.__file__).parents[1] / "eaves.libs/libgomp.so.1").exists(), eaves.__file__

torch.set_num_threads(3)
x = torch.randn(512, 4096, generator=torch.Generator().manual_seed(0))
torch.testing.assert_close(eaves.softmax(x), torch.softmax(x.double(), -1).float())
assert eaves._native.system_info()["threads"] == 3

loaded = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines() if "libgomp" in line}
assert len(loaded) == 1, loaded
print(f"With {sys.argv[1]} imported first, both use {loaded.pop()}")
