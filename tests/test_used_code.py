"""An edit changes a class's digest if it can change what the class computes, and as a rule not otherwise."""

import pytest

from pe_jax import used_code

FILES = {
    "mine": '''"""My encodings."""
import dataclasses, numpy as np
import kit.tables
from kit import rates
from kit.rates import BASE
rng = np.random.default_rng(0)
# TOP
TABLE = rng.normal(size=4)
SPARE = 7
def helper(lag):
    return TABLE * lag * BASE
class Base:
    power = 2
@dataclasses.dataclass(frozen=True)
class A(Base):
    """Damped."""
    def lag_bias(self, lag):
        import late
        return helper(lag) ** self.power * rates.rate() * kit.tables.ROWS * late.SCALE
class B:
    slope = 0.25
# END
''',
    "kit/__init__.py": "",
    "kit/rates.py": "from . import base\nBASE = 10\nUNUSED = 11\ndef rate():\n    return base.RATE\n# END",
    "kit/base.py": "RATE = 0.5\nOTHER = 0.75",
    "kit/tables.py": "ROWS = 12\nCOLUMNS = 13",
    "late.py": "SCALE = 14",
    "extra.py": "WIDTH = 15",
    "patches.py": "import numpy\nnumpy.pi = 3",
}


def digest(file="mine", old="", new=""):
    assert old in FILES[file]
    sources = {name: text.encode() for name, text in (FILES | {file: FILES[file].replace(old, new)}).items()}
    return used_code.digest(sources.pop("mine"), frozenset({"A"}), sources)


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("mine", "# TOP", "# another comment\n\n"),
        ("mine", "\n", "\r\n"),
        ("mine", '"""My', '\ufeff"""Our'),
        ("mine", '    """Damped."""\n', ""),
        ("mine", "TABLE * lag * BASE", "(TABLE*lag) * BASE"),
        ("mine", "SPARE = 7", "SPARE = 8"),
        ("mine", "slope = 0.25", "slope = 0.5"),
        ("mine", "# END", "@dataclasses.dataclass(frozen=True)\nclass C(A):\n    power: int = 3"),
        ("mine", "import dataclasses,", "import math, dataclasses,"),
        ("mine", "# END", "import extra\nclass C:\n    width = extra.WIDTH"),
        ("mine", "# END", 'if __name__ == "__main__":\n    print(B())'),
        ("kit/rates.py", "# END", "def new():\n    return 1"),
        ("kit/rates.py", "11", "1"),
        ("kit/base.py", "0.75", "1"),
        ("kit/tables.py", "13", "1"),
    ],
)
def test_an_edit_that_the_class_cannot_see_keeps_its_digest(file, old, new):
    assert digest(file, old, new) == digest()


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("mine", "** self.power", "* self.power"),
        ("mine", "power = 2", "power = 3"),
        ("mine", "TABLE * lag", "TABLE + lag"),
        ("mine", "default_rng(0)", "default_rng(1)"),
        ("mine", "numpy as np", "jax.numpy as np"),
        ("mine", "# TOP", "EARLIER = rng.normal()"),
        ("mine", "# TOP", "EARLIER = np.random.rand()"),
        ("mine", "# END", "TABLE[0] = 0"),
        ("mine", "# END", "TABLE *= 2"),
        ("mine", "# END", "A.power = 3"),
        ("mine", "# END", "class C:\n    A.power = 3"),
        ("mine", "# END", "done = setattr(A, 'power', 3)"),
        ("mine", "# END", "def helper(lag):\n    return lag"),
        ("mine", "# END", "from extra import *"),
        ("mine", "# END", "import patches"),
        ("mine", "# END", "def broken(:"),
        ("kit/rates.py", "10", "1"),
        ("kit/base.py", "0.5", "1"),
        ("kit/tables.py", "12", "1"),
        ("late.py", "14", "1"),
    ],
)
def test_an_edit_that_may_reach_the_class_changes_its_digest(file, old, new):
    assert digest(file, old, new) != digest()


@pytest.mark.parametrize("reading", ["globals()[self.name]", "getattr(kit, self.name)"])
def test_code_that_looks_names_up_depends_on_them_all(reading):
    def with_rate(rate):
        source = f"import kit\nRATE = {rate if 'globals' in reading else 0}\nclass A:\n def f(self): return {reading}"
        return used_code.digest(source.encode(), frozenset({"A"}), {"kit.py": f"RATE = {rate}".encode()})

    assert with_rate(1) != with_rate(2)
