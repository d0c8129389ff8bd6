"""The manual's support tables say what the code does. `make tables` rewrites them."""

import collections
import re

import jax
import jax.numpy as jnp
import pytest

import pe_jax as pe
from pe_jax.encodings import AXIAL_ENCODINGS, ENCODINGS
from pe_jax.encodings.nope import in_attention
from pe_jax.kernels import arguments
from pe_jax.kernels.checks import support
from tests.processes import ROOT

PAGE = ROOT / "docs/reference/attention.md"
SECTION = re.compile(r"(?<=<!-- support -->\n).*?(?=\n<!-- end -->)", re.DOTALL)

LENGTH, HEADS = 256, 4
ARGUMENTS = {
    "is_causal": True,
    "window": 9,
    "segment_ids": jnp.ones(LENGTH, int),
    "offset": 3,
    "return_lse": True,
    "key_start": 1,
    "key_stop": 9,
    "mask": jnp.ones(LENGTH, bool),
    "bias": jnp.ones(LENGTH),
    "soft_cap": 50.0,
    "sink_logits": jnp.ones(HEADS),
    "dropout_rate": 0.1,
}


def served(encoding, **given):
    """Whether each fused implementation takes a causal call in bfloat16."""
    encoding, found = in_attention(encoding.at_length(LENGTH)), {}
    width = getattr(encoding, "required_head_dim", None) or 64

    def call(q, x, positions):
        key = jax.random.key(0)
        params = encoding.init(key, num_heads=HEADS, head_dim=width, model_dim=x.shape[2])
        tags = encoding.tag(encoding.init_input(key, model_dim=x.shape[2]), x, positions)[1]
        side, kv_side, _ = encoding.prepare(params, pe.Layer(x, q, q, q, positions, tags))
        options = {"params": params, "side": side, "kv_side": kv_side, "is_causal": True, "dropout_key": key}
        found.update(support.refusals(*arguments.resolve(q, q, q, encoding=encoding, **options | given)))

    shapes = {(HEADS, width): "bfloat16", (32,): "float32", (): "int32"}
    jax.eval_shape(
        call, *(jax.ShapeDtypeStruct((1, LENGTH, *shape), dtype) for shape, dtype in shapes.items())
    )
    return tuple(reason is None for reason in found.values())


def table(title, rows):
    alike = collections.defaultdict(list)
    for name, answers in rows.items():
        alike[answers].append(name)
    lines = [f"| {title} | `reference`, `xla` | `tpu` | `gpu` | `cudnn` |", "|---" * 5 + "|"]
    for answers in sorted(alike, reverse=True):
        lines.append(f"| {', '.join(alike[answers])} | {' | '.join('yes' if x else 'no' for x in answers)} |")
    return "\n".join(lines)


def tables():
    encodings = {f"`{name}`": served(kind()) for name, kind in (ENCODINGS | AXIAL_ENCODINGS).items()}
    encodings["`t5` with explicit `positions`"] = served(pe.T5Bias(), positions=jnp.arange(LENGTH))
    taken = {f"`{name}`": served(pe.NoPE(), **{name: value}) for name, value in ARGUMENTS.items()}
    return f"{table('Encoding', encodings)}\n\n{table('Argument', taken)}"


@pytest.mark.compiler
def test_the_manual_has_the_tables_that_the_code_gives():
    assert SECTION.findall(PAGE.read_text()) == [tables()]


if __name__ == "__main__":
    PAGE.write_text(SECTION.sub(tables(), PAGE.read_text()))
