import ast
import subprocess
import sys
from pathlib import Path

import pytest

import pe_jax
from pe_jax import values
from pe_jax.errors import UserError

ROOT = Path(pe_jax.__file__).parent
LAYERS = [
    "cli",
    "api",
    "training",
    "runs",
    "config",
    "reports",
    "evaluation",
    "tasks",
    "models",
    "data",
    "nnx.py",
    "kernels",
    "encodings",
]


def test_imports_point_down():
    for path in ROOT.rglob("*.py"):
        if path.parent == ROOT and path.stem.startswith("_"):
            continue
        layer = path.relative_to(ROOT).parts[0]
        above = LAYERS[: LAYERS.index(layer)] if layer in LAYERS else LAYERS
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for name in (
                    f"{getattr(node, 'module', '')}.{alias.name}".strip(".") for alias in node.names
                ):
                    assert name.split(".")[:2] not in (["pe_jax", upper] for upper in above), (
                        f"{path}: {name}"
                    )


def test_the_library_needs_none_of_the_trainers_packages():
    script = """
import sys
sys.modules.update(dict.fromkeys("flax optax orbax grain sentencepiece omegaconf rich matplotlib etils".split()))
import jax.numpy as jnp, pe_jax as pe
x = jnp.ones((1, 2, 1, 2))
assert pe.attention(x, x, x, encoding=pe.RoPE()).shape == x.shape
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT.parent)


@pytest.mark.parametrize(
    ("kind", "written", "meant"),
    [
        (int, "8k", 8192),
        (int, "8,192", 8192),
        (int, "1e5", 100_000),
        (float, "3e-4", 3e-4),
        (bool, "False", False),
        (int | None, "null", None),
        (str, 145, "145"),
        (tuple[int, ...], "128,1k, 8K", (128, 1024, 8192)),
        (tuple[int | None, ...], 32, (32,)),
    ],
)
def test_values_as_people_write_them(kind, written, meant):
    assert values.convert(kind, written, "key") == meant


@pytest.mark.parametrize(
    ("kind", "written"),
    [
        (int, "1.5"),
        (int, True),
        (float, "nan"),
        (float, "0,5"),
        (float, "0,001"),
        (float, "1,500"),
        (int, "0,010"),
        (bool, "2"),
        (int, None),
    ],
)
def test_values_that_make_no_sense(kind, written):
    with pytest.raises(UserError, match="key must be"):
        values.convert(kind, written, "key")


@pytest.mark.parametrize("written", ["1,536", "1,280", "8,192", "10,240", "49,152", "128,000", "64, 2,048"])
def test_a_list_that_may_hold_a_grouped_number_is_refused(written):
    with pytest.raises(UserError, match="could be one number or two"):
        values.convert(tuple[int, ...], written, "key")
    assert values.convert(tuple[int, ...], "32,256,64,512,100,200", "key") == (32, 256, 64, 512, 100, 200)
