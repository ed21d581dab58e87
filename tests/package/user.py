"""Runs the README's example, in a Python that has nothing but the wheel and its dependencies."""

import contextlib
import io
from pathlib import Path

import numpy as np

import eaves

package = Path(eaves.__file__).parent
assert "site-packages" in package.parts, package
assert (package / "py.typed").exists()
assert (package / "_native.pyi").exists()
assert eaves.softmax.__doc__

example = (Path(__file__).parents[2] / "README.md").read_text().split("```python\n")[1].split("```")[0]
with contextlib.redirect_stdout(io.StringIO()) as printed:
    exec(example, {})
got, promised = (text.strip().strip("[]").split() for text in (printed.getvalue(), example.split("# ")[-1]))
np.testing.assert_allclose(np.array(got, float), np.array(promised, float), rtol=1e-6)
print("The wheel runs the README's example.")
