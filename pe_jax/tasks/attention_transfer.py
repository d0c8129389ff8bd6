"""Trains each layer's attention to give what that of the model in `init_from` gives, under another encoding."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from pe_jax.errors import require
from pe_jax.models import layers, remat
from pe_jax.models.blocks import Block
from pe_jax.models.language import LanguageModel
from pe_jax.models.layers import Hidden
from pe_jax.models.token_info import TokenInfo
from pe_jax.models.transformer import Transformer, run_layer
from pe_jax.tasks.base import Batch
from pe_jax.tasks.language import Language


class AttentionTransfer(Language):
    """Both attentions read the teacher's states, so each layer learns alone and no error compounds.

    The loss is the mean, over layers and tokens, of the squared difference between their outputs, as a share of
    the squared norm of the stream that the teacher's layer then passes on.
    """

    trained_on, has_teacher = "the relative error of attention's outputs", True

    def loss(self, model: LanguageModel, batch: Batch, key: PRNGKeyArray | None) -> tuple[Array, Array]:
        info = TokenInfo.from_segments(batch["tokens"], batch.get("segment_ids"))
        errors = layer_errors(model.body, batch["teacher"], batch["tokens"], info, key)  # type: ignore[arg-type]
        return errors.mean(), jnp.float32(batch["tokens"].size)


def layer_errors(
    student: Transformer, teacher: Transformer, tokens: Array, info: TokenInfo, key: PRNGKeyArray | None
) -> Float[Array, "layers"]:
    """Each layer's relative error, summed over the tokens."""
    for kind in (*student.pattern, *teacher.pattern):
        require(
            not (
                kind.encoding.has("input")
                or kind.encoding.token_inputs
                or kind.conv
                or kind.mixer
                or kind.canon
            ),
            f"task=attention_transfer matches attention alone, and {kind} acts outside it",
        )
    period = math.lcm(len(student.pattern), len(teacher.pattern))

    def layer(place: int, ours: Block, theirs: Block, number: Array, x: Hidden) -> tuple[Hidden, Array]:
        wanted = run_layer(teacher.pattern[place % len(teacher.pattern)], theirs, number, x, info)
        own, kind = info._replace(layer=number + 1), student.pattern[place % len(student.pattern)]
        found = ours.attention(wanted.mixed.inputs.x, kind, own, None, layers.fold(key, number)).output
        error, size = (
            jnp.square(each.astype(jnp.float32)).sum(axis=-1)
            for each in (found - wanted.mixed.output, wanted.x)
        )
        return wanted.x, (error / size).sum()

    def repeat(x: Hidden, scanned: tuple[Array, list[Block], list[Block]]) -> tuple[Hidden, Array]:
        errors = []
        for place, (ours, theirs) in enumerate(zip(*scanned[1:], strict=True)):
            run = remat.checkpoint(functools.partial(layer, place), student.config.remat)
            x, error = run(ours, theirs, scanned[0] + place, x)
            errors.append(error)
        return x, jnp.stack(errors)

    firsts = jnp.arange(0, student.config.layers, period)
    scanned = firsts, _restacked(student, period), _restacked(teacher, period)
    return jax.lax.scan(repeat, teacher.input(tokens, info)[0], scanned)[1].ravel()


def _restacked(body: Transformer, period: int) -> list[Any]:
    """Its stacks as they would be if its pattern were `period` layers long."""
    every = period // len(body.pattern)
    return [
        jax.tree.map(lambda x, first=first: x[first::every], stack)
        for first in range(every)
        for stack in body.stacks
    ]
