"""A checkpoint policy that saves attention's two names keeps its forward pass from running twice."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import checkpoint_policies as policies

import pe_jax as pe
from pe_jax.kernels import arguments, cudnn, dispatch, gpu
from tests import jaxprs
from tests.kernels import cudnn_card

NAMES = policies.save_only_these_names("attention_out", "attention_lse")
Q = jax.ShapeDtypeStruct((1, 256, 2, 64), jnp.bfloat16)
WORK = ("dot_general", "pallas_call", "pure_callback", "mpmd_map", "core_map", "dot_product_attention")
NEEDS_MOSAIC = pytest.mark.skipif(jax.__version_info__ < gpu.MIN_JAX, reason="needs a newer jax")


@pytest.mark.parametrize(
    ("implementation", "options"),
    [
        ("xla", {}),
        ("xla", {"encoding": pe.StickBreaking()}),
        ("tpu", {"interpret": True}),
        pytest.param("gpu", {}, marks=NEEDS_MOSAIC),
        ("cudnn", {}),
    ],
)
def test_saving_the_names_runs_the_forward_pass_once(implementation, options, monkeypatch):
    if implementation in ("gpu", "cudnn"):
        cudnn_card.install(monkeypatch, "NVIDIA H100 PCIe", "9.0")

    def loss(q):
        return jnp.sin(
            pe.attention(q, 2 * q, 3 * q, is_causal=True, implementation=implementation, **options)
        ).sum()

    def work(loss):
        equations = jaxprs.equations(jax.value_and_grad(loss), Q)
        return sum(equation.primitive.name.startswith(WORK) for equation, _ in equations)

    once, twice = work(loss), work(jax.checkpoint(loss))
    if options.get("encoding"):  # a walk, whose hook also takes products outside its two passes
        assert once <= work(jax.checkpoint(loss, policy=NAMES)) < twice
    else:
        assert once == work(jax.checkpoint(loss, policy=NAMES)) < twice


def test_cudnn_takes_packed_rows_with_a_large_workspace_only_by_name(monkeypatch):
    cudnn_card.install(monkeypatch, "NVIDIA H100 PCIe", "9.0", cuda=12_080)  # which rules out `gpu`

    def choice(name, batch):
        def choose(q):
            resolved = arguments.resolve(
                q, q, q, encoding=pe.RoPE(), segment_ids=np.ones((batch, 1024), np.int32)
            )
            choices.append(dispatch.choose(name, *resolved))

        choices = []
        jax.eval_shape(choose, jax.ShapeDtypeStruct((batch, 1024, 16, 64), jnp.bfloat16))
        return choices[0]

    assert 16 * 1024 * 16 * 64 * 4 * cudnn.most_documents(1024) == cudnn.MOST_WORKSPACE
    assert choice(None, 16).implementation == choice("cudnn", 64).implementation == "cudnn"
    assert choice(None, 64).implementation == "xla"
    assert "4.0 GiB of workspace" in str(choice(None, 64))
