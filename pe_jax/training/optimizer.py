"""The built-in optimisers and schedules, and what lets any other Optax transformation train a model."""

import math
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from pe_jax.config.sections import TrainConfig
from pe_jax.errors import require
from pe_jax.kernels.sharded import FSDP, TENSOR
from pe_jax.models import sharding
from pe_jax.models.weights import Weights, is_matrix

# The keys that a transformation of the user's own replaces.
REPLACED = {
    "train.learning_rate",
    "train.encoding_rate",
    "train.fresh_rate",
    "train.weight_decay",
    "train.encoding_decay",
    "train.clip",
    "train.beta1",
    "train.beta2",
    "train.epsilon",
}
REPLACED |= {"train.schedule", "train.warmup_steps", "train.decay_to", "train.decay_share"}
_STACKED = re.compile(r"(.*)\.stacks\.(\d+)\.(.*)")


def schedule(config: TrainConfig) -> optax.Schedule:
    """Returns the learning rate as a function of the number of steps taken so far."""
    peak, warmup = config.learning_rate, config.warmup_steps
    rest = max(config.steps - warmup, 1)
    if config.schedule == "cosine":
        after = optax.cosine_decay_schedule(peak, rest, config.decay_to)
    elif config.schedule == "constant":
        after = optax.constant_schedule(peak)
    else:
        falling = (
            rest if config.schedule == "linear" else min(math.ceil(config.decay_share * config.steps), rest)
        )
        after = optax.linear_schedule(peak, peak * config.decay_to, falling, rest - falling)
    return optax.join_schedules([lambda count: peak * (count + 1) / max(warmup, 1), after], [warmup])


def make(config: TrainConfig, fresh: Mapping[str, np.ndarray] | None = None) -> optax.GradientTransformation:
    """Returns the optimiser that the config names. Checkpoints store its state under the names of its stages.

    `fresh` has masks of the weights that `init_from` does not supply, which learn at `fresh_rate`.
    """
    factors = {
        name: np.where(mask, config.fresh_rate, 1).astype(np.float32)
        for name, mask in (fresh or {}).items()
        if learns(config, name)
    }
    require(
        config.fresh_rate == 1 or factors,
        "train.fresh_rate cannot apply: this run trains no weight that it adds to a model in init_from",
    )

    def hasten(updates: Any, _: Any) -> Weights:
        return updates | {name: factor * updates[name] for name, factor in factors.items()}

    def decays(weights: Weights) -> dict[str, bool]:
        """The network's matrices: not norms, biases or an encoding's parameters."""
        return {name: is_matrix(name) and learns(config, name) for name in weights}

    def of_encoding(weights: Weights) -> dict[str, bool]:
        found = {name: "encoding" in name.split(".") and learns(config, name) for name in weights}
        for key in ("encoding_rate", "encoding_decay"):
            require(
                getattr(config, key) == getattr(TrainConfig, key) or any(found.values()),
                f"train.{key} cannot apply: this run trains no parameter of an encoding",
            )
        return found

    return optax.named_chain(
        ("clip", optax.identity() if config.clip is None else optax.clip_by_global_norm(config.clip)),
        _direction(config),
        ("decay", optax.add_decayed_weights(config.weight_decay, decays)),
        ("encoding_decay", optax.add_decayed_weights(config.encoding_decay, of_encoding)),
        ("encoding", optax.masked(optax.scale(config.encoding_rate), of_encoding)),
        ("fresh", optax.stateless(hasten)),
        ("rate", optax.scale_by_learning_rate(schedule(config))),
    )


def by_layer(
    inner: optax.GradientTransformation, config: TrainConfig
) -> optax.GradientTransformationExtraArgs:
    """Shows a transformation each trained weight of each layer on its own, and no frozen weight.

    A model stacks its layers' weights. Given those, Muon would take a stack of norms for a matrix and a stack of
    matrices for something else, and LAMB would give all layers one trust ratio.
    """
    inner = optax.with_extra_args_support(inner)

    def apart(weights: Weights) -> Weights:
        return {
            own: weights[name][place] if _STACKED.match(name) else weights[name]
            for name, names in _layers(weights).items()
            for place, own in enumerate(names)
            if learns(config, name)
        }

    def stacked(parts: Weights, others: Weights) -> Weights:
        return others | {
            name: jnp.stack([parts[own] for own in names]) if _STACKED.match(name) else parts[name]
            for name, names in _layers(others).items()
            if learns(config, name)
        }

    def init(weights: Weights) -> Any:
        # The count keeps the state from being empty, which a checkpoint cannot be.
        return {"count": jnp.zeros((), jnp.int32), "inner": inner.init(apart(weights))}

    def update(gradients: Weights, state: Any, weights: Weights, **extra: Any) -> tuple[Weights, Any]:
        value_fn: Callable[[Weights], jax.Array] | None = extra.get("value_fn")
        if value_fn is not None:  # for a line search
            extra |= {"grad": apart(gradients), "value_fn": lambda parts: value_fn(stacked(parts, weights))}
        updates, after = inner.update(apart(gradients), state["inner"], apart(weights), **extra)
        return stacked(updates, optax.tree.zeros_like(weights)), {"count": state["count"] + 1, "inner": after}

    return optax.GradientTransformationExtraArgs(init, update)  # type: ignore[arg-type]


def learns(config: TrainConfig, name: str) -> bool:
    """Whether the weight of this name is trained, or else frozen."""
    return config.only is None or config.only in name.split(".")


def _direction(config: TrainConfig) -> tuple[str, optax.GradientTransformation]:
    """The stage that turns gradients into updates whose entries are at most about 1."""
    adam = optax.scale_by_adam(config.beta1, config.beta2, config.epsilon)
    if config.optimizer == "adamw":
        return "adam", adam
    if config.optimizer == "adafactor":
        return "adafactor", by_layer(
            optax.chain(optax.scale_by_factored_rms(), optax.clip_by_block_rms(1)), config
        )

    def labels(weights: Weights) -> dict[str, str]:
        return {name: "muon" if is_matrix(name) and _STACKED.match(name) else "adam" for name in weights}

    # The momentum is kept where the weights are. Only the iterations need whole matrices.
    momentum = _scale_by_muon(ns_steps=0)
    muon = optax.chain(momentum, optax.stateless(lambda stacks, _: _orthogonalised(stacks)))
    return "muon", optax.partition({"muon": muon, "adam": adam}, labels)


def _scale_by_muon(**options: Any) -> optax.GradientTransformation:
    """Optax's Muon, for stacks of matrices."""
    axes = optax.contrib.MuonDimensionNumbers(reduction_axis=-2, output_axis=-1)
    return optax.contrib.scale_by_muon(
        weight_dimension_numbers=lambda tree: jax.tree.map(lambda _: axes, tree), **options
    )


def _orthogonalised(stacks: Any) -> Any:
    """Each layer's matrix by Newton-Schulz iterations, scaled to AdamW's size as in Liu et al. (arXiv 2502.16982).

    Each device takes whole layers, so the matrices travel once each way, and not in every iteration.
    """
    iterations = _scale_by_muon(beta=0.0, nesterov=False)

    def of_stack(path: tuple, stack: jax.Array) -> jax.Array:
        rule, spare = sharding.rule_of(path[0].key), -len(stack) % sharding.ways(FSDP, TENSOR)
        padded = sharding.constrain(jnp.pad(stack, [(0, spare), (0, 0), (0, 0)]), rule)
        layers = sharding.constrain(padded, "layers")
        layers, _ = iterations.update(layers, iterations.init(layers))
        padded = sharding.constrain(sharding.constrain(layers, "layers"), rule)
        return 0.2 * math.sqrt(max(stack.shape[-2:])) * padded[: len(stack)]

    return jax.tree.map_with_path(of_stack, stacks)


def _layers(weights: Weights) -> dict[str, Collection[str]]:
    """For each weight, the names of its layers' parts, such as `body.layers.3.mlp.up.kernel`."""
    found = {name: _STACKED.match(name) for name in weights}
    stacks = {(each[1], each[2]) for each in found.values() if each}

    def names(name: str, stack: re.Match) -> list[str]:
        period = sum(owner == stack[1] for owner, _ in stacks)
        return [
            f"{stack[1]}.layers.{int(stack[2]) + n * period}.{stack[3]}" for n in range(len(weights[name]))
        ]

    return {name: names(name, stack) if stack else [name] for name, stack in found.items()}
