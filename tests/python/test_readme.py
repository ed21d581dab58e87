"""The README's Python example prints what its comment says."""

import re
from pathlib import Path

import pytest


def numbers_in(text):
    return [float(number) for number in re.findall(r"-?\d+\.?\d*", text)]


def test_python_example(capsys):
    readme = (Path(__file__).parents[2] / "README.md").read_text(encoding="utf-8")
    example = re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1]
    promised = numbers_in(example.rsplit("#", 1)[1])
    exec(example, {})
    assert promised
    assert numbers_in(capsys.readouterr().out) == pytest.approx(promised, rel=1e-6)
