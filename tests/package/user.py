"""Run by a Python that has nothing but the wheel and its dependencies."""

from pathlib import Path

import numpy as np

import eaves

package = Path(eaves.__file__).parent
assert "site-packages" in package.parts, package
assert (package / "py.typed").exists()
np.testing.assert_allclose(eaves.softmax(np.log([1.0, 3.0])), [0.25, 0.75])
print("The wheel works.")
