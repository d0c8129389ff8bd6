import ast
import graphlib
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
    "nnx",
    "kernels",
    "encodings",
]


def imports():
    """The modules of the package that each imports, anywhere in its file. The root only offers the others lazily."""
    paths = {
        ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for path in ROOT.rglob("*.py")
    }
    del paths["pe_jax"]

    def imported(path):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{path} has a relative import"
                names = (f"{node.module}.{alias.name}" for alias in node.names)
                yield from (name if name in paths else node.module for name in names)

    return {module: paths.keys() & set(imported(path)) for module, path in paths.items()}


def test_imports_point_down():
    graph = imports()
    assert {f"pe_jax.{layer}" for layer in LAYERS} <= graph.keys()
    assert {path.parent.name for path in ROOT.glob("*/__init__.py")} <= set(LAYERS)
    for module, imported in graph.items():
        layer = module.split(".")[1]
        if not layer.startswith("_"):
            above = LAYERS[: LAYERS.index(layer)] if layer in LAYERS else LAYERS
            assert not [name for name in imported if name.split(".")[1] in above], module


def test_no_modules_import_each_other_in_a_cycle():
    graphlib.TopologicalSorter(imports()).prepare()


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
