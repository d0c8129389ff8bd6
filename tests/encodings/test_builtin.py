"""One line builds an encoding in."""

import shutil
import subprocess
import sys

from tests.processes import ROOT

DAMPED = """
import dataclasses
from pe_jax.encodings.base import Encoding

@dataclasses.dataclass(frozen=True)
class Damped(Encoding):
    rate: float = 0.1
"""

USE = """
import sys
import pe_jax as pe
from pe_jax import values
assert not hasattr(pe, "__wrapped__") and "jax" not in sys.modules
from pe_jax import *
from pe_jax.encodings import ENCODINGS, parse
assert Damped is pe.Damped is ENCODINGS["damped"] and "Damped" in dir(pe)
assert parse.parse("damped(rate=2)") == pe.Damped(2.0)
assert not hasattr(pe, "Dampened")
"""


def test_a_file_and_one_line_give_the_export_and_the_name_in_configs(tmp_path):
    package = shutil.copytree(ROOT / "pe_jax", tmp_path / "pe_jax")
    (package / "encodings/damped.py").write_text(DAMPED)
    with (package / "encodings/builtin.py").open("a") as file:
        file.write("from pe_jax.encodings.damped import Damped as Damped\n")
    subprocess.run([sys.executable, "-c", USE], check=True, cwd=tmp_path)
