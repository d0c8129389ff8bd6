"""The private names of jax's that the kernels lean on, in whichever jax is installed."""

import importlib
import inspect
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pe_jax.kernels import compat, gpu
from tests.processes import ROOT

needs_mosaic = pytest.mark.skipif(jax.__version_info__ < gpu.MIN_JAX, reason="Mosaic GPU needs a later jax")


def test_the_kernels_name_jaxs_private_parts_in_one_module():
    sources = (ROOT / "pe_jax/kernels").rglob("*.py")
    private = ("jax._src", "_infer_arch", "_registers=")
    assert [path.name for path in sources if any(name in path.read_text() for name in private)] == [
        "compat.py"
    ]


def test_cudnn_takes_packed_documents():
    parameters = inspect.signature(compat.cudnn().dot_product_attention).parameters
    assert {"q_seqlen", "kv_seqlen", "q_offsets", "kv_offsets", "sliding_window_length"} <= parameters.keys()
    assert {"CAUSAL", "PADDING", "NO_MASK"} <= compat.cudnn().MaskType.__members__.keys()


def test_the_cuda_runtime_is_read_from_where_jax_keeps_it(monkeypatch):
    class Versions:
        cuda_runtime_get_version = staticmethod(lambda: 12_091)

    monkeypatch.setattr("jax._src.lib.cuda_versions", Versions)
    assert compat.cuda_runtime_version() == 12_091


@needs_mosaic
def test_mosaic_can_be_told_the_capability(monkeypatch):
    utils = importlib.import_module("jax.experimental.mosaic.gpu.utils")
    monkeypatch.setattr(utils, "_infer_arch", utils._infer_arch)  # puts it back afterwards
    answers = [None, (8, 6)]
    compat.tell_mosaic_the_capability(answers.pop)
    assert (utils.get_arch(), utils.get_arch()) == (utils.Arch(8, 6), utils.Arch(9, 0))


@needs_mosaic
@pytest.mark.parametrize("width", [32, 64])
def test_a_product_and_a_left_operand_keep_each_element_in_the_same_place(width):
    """Which is why `as_left_operand` may relabel one as the other. The interpreter never runs that."""

    def places(layout):
        """Each element's warp, lane, register, and place in the register."""
        layout = layout.to_mgpu()
        tiled = np.array([layout.tiling.tile_indices(index) for index in np.ndindex(64, width)]).T
        sizes = np.array(layout.tiling.tile_shape((64, width)))
        groups = [list(layout.partitioned_warp_dims), list(layout.lane_dims), [layout.vector_dim]]
        groups.append([axis for axis in range(-len(sizes), 0) if all(axis not in group for group in groups)])
        return [np.ravel_multi_index(tiled[group], sizes[group]) for group in groups]

    layouts = compat.mosaic_gpu().Layout
    np.testing.assert_array_equal(places(layouts.WGMMA), places(layouts.MMA_LHS(jnp.bfloat16)))


def test_importing_the_package_keeps_products_before_reductions_right():
    """Without it, jaxlib 0.10.2 gets both of these wrong on a CPU."""
    program = """
import jax, numpy as np, pe_jax
from scipy import special
x, a, b = (np.random.default_rng(0).standard_normal(n, "f") / 4 for n in [(128, 512), (512, 128), (128, 128)])
found = jax.jit(lambda x, a, b: jax.nn.softmax(x @ (a @ b)))(x, a, b)
np.testing.assert_allclose(found, special.softmax(x @ (a @ b), axis=1), atol=1e-4)
rows = np.random.default_rng(0).standard_normal((40_000, 3), "f")
found = jax.jit(jax.vmap(lambda row: ((np.eye(3, dtype="f") @ row) ** 2).sum()))(rows)
np.testing.assert_allclose(found, (rows**2).sum(axis=1), rtol=1e-5)
"""
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"XLA_FLAGS": ""}, cwd=ROOT, check=True)


@pytest.mark.parametrize(
    ("start", "warns"),
    [
        ("jax.devices(); import pe_jax", True),
        ("import pe_jax; os.environ['XLA_FLAGS'] = ''; jax.devices(); pe_jax.RoPE", True),
        ("import pe_jax; jax.devices(); pe_jax.RoPE", False),
    ],
)
def test_a_flag_that_comes_too_late_is_reported_where_it_matters(start, warns):
    command = [sys.executable, "-c", f"import os, jax; {start}"]
    environment = os.environ | {"XLA_FLAGS": "", "JAX_PLATFORMS": "cpu"}
    errors = subprocess.run(
        command, env=environment, cwd=ROOT, check=True, capture_output=True, text=True
    ).stderr
    assert errors.count("Start Python again") == (warns and jax.lib.__version__ == "0.10.2")
