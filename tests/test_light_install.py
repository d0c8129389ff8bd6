"""The manual's light install works as it is written, on the newest jax that this Python can have."""

import re
import shlex
import shutil
import subprocess
import venv

import pytest

from tests.processes import ROOT

CHECK = """
import importlib.metadata
import numpy as np

assert all(np.allclose(result, out, atol=1e-5) for result in (on_mesh, stated, by_hand))
assert np.isfinite(jax.jit(jax.grad(lambda params: attend(params, *split).sum()))(params)["phase"]).all()
print(jax.__version__, len(list(importlib.metadata.distributions())))
"""


@pytest.mark.slow
def test_attention_runs_on_a_handful_of_packages(tmp_path):
    page = (ROOT / "docs/guides/other-models.md").read_text()
    source, environment = tmp_path / "source", tmp_path / "venv"
    shutil.copytree(ROOT / "pe_jax", source / "pe_jax")
    for name in ("pyproject.toml", "requirements.txt", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    venv.create(environment, with_pip=True)
    python = [environment / "bin/python", "-I"]
    for arguments in re.findall(r"(?m)^pip install (.*)", page):
        subprocess.run(
            [*python, "-m", "pip", "install", "--no-compile", *shlex.split(arguments)], cwd=source, check=True
        )

    examples = re.findall(r"```python\n(.*?)```", page.partition("## In Equinox")[0], re.DOTALL)
    script = "\n".join(["import jax; jax.config.update('jax_num_cpu_devices', 8)", *examples, CHECK])
    printed = subprocess.check_output([*python, "-W", "error", "-c", script], cwd=tmp_path, text=True)
    print(printed)
    assert int(printed.split()[1]) <= 16
