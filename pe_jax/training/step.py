"""One optimiser step as a program on a mesh."""

from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array

from pe_jax.config.sections import Config
from pe_jax.errors import require, require_choice
from pe_jax.kernels import dispatch, unoptimised
from pe_jax.kernels.sharded import BATCH, CONTEXT, FSDP, TENSOR
from pe_jax.models import sharding, weights
from pe_jax.models.frozen import frozen_weights
from pe_jax.models.weights import Weights
from pe_jax.tasks.base import Batch, Task
from pe_jax.training import compiler, lora, mixed_precision, parent
from pe_jax.training import optimizer as optimizers

_WEIGHTS, _DROPOUT, _ADAPTERS = range(3)  # what each of a run's random keys is for
_FEW_WEIGHTS = 2**22  # unoptimised code draws this many in half a second


class State(NamedTuple):
    """All that training changes. With the step's number, it fixes the rest of the run."""

    weights: Weights
    optimizer: optax.OptState


class Program:
    """A run's computation. Making one touches neither a device nor the data.

    Attributes:
        abstract_model: The model, with shapes in place of arrays.
        frozen: The weights that `train.lora` keeps out of the `State`, and the adapters that it adds.
        structure: That of the model with any adapters.
        state: The shapes and shardings of the `State`.
        batch: The shapes and shardings of a global batch.
        teacher: What the task learns from, if it has one. Its weights go to each step as `batch["teacher"]`.
    """

    def __init__(
        self, config: Config, task: Task, mesh: Mesh, optimizer: optax.GradientTransformation | None = None
    ) -> None:
        self.config, self.task, self.mesh, self.optimizer = config, task, mesh, optimizer
        with jax.set_mesh(mesh):
            _check_mesh(config)
            self.abstract_model = jax.eval_shape(self._new_model, self.seed_and_step(0))
            _, names = weights.split(self.abstract_model)
            self._stopped = frozen_weights(self.abstract_model, config.train.length)
            if config.train.only is not None:
                parts = {part for name in names for part in name.split(".") if not part.isdigit()}
                require_choice("train.only", config.train.only, sorted(parts))
            self.frozen = lora.Frozen(config, task, self.abstract_model, mesh)
            self.structure = self.frozen.adapters.structure(self.abstract_model)
            chosen = self._built_in() if optimizer is None else optimizers.by_layer(optimizer, config.train)
            self._optimizer = optax.with_extra_args_support(chosen)
            self.state = sharding.placed(jax.eval_shape(self._new_state, self.seed_and_step(0)), mesh)
            self.teacher = parent.Teacher(config, mesh) if task.has_teacher else None
        self.batch = {}
        for name, example in task.example_shapes().items():
            shape = config.train.batch_size, *example.shape
            self.batch[name] = jax.ShapeDtypeStruct(
                shape, example.dtype, sharding=sharding.of_batch(shape, mesh)
            )

    @property
    def parameters(self) -> int:
        return sum(x.size for x in jax.tree.leaves(self.abstract_model))

    @property
    def tokens_per_step(self) -> int:
        return self.config.train.batch_size * self.config.train.length

    @property
    def flops_per_step(self) -> float:
        """Model FLOPs: a forward pass, and twice that for the backward. Recomputation does not count."""
        return self._flops(self.config.train.length)

    @property
    def flops_outside_attention(self) -> float:
        """The part of `flops_per_step` that does not grow with the length of a sequence."""
        return self._flops(1)

    def seed_and_step(self, step: int) -> np.ndarray:
        """Returns [seed, step], with the first step as 0. Passing them as an array avoids recompiling for each seed."""
        return np.array([self.config.seed, step], np.int32)

    def initial_state(self) -> State:
        with jax.set_mesh(self.mesh):
            jit = unoptimised.jit if self.parameters <= _FEW_WEIGHTS else jax.jit
            return jit(self._new_state, out_shardings=self._state_shardings)(self.seed_and_step(0))

    def load_constants(self) -> dict[str, Weights]:
        """The weights that no step changes. Each step is given them in its batch."""
        return {key: holder.load() for key, holder in self._constants.items()}

    def model(self, trained: Weights, constants: dict[str, Any]) -> Any:
        """The model with these trained weights. `constants` may be a step's whole batch."""
        return self.structure.merge(constants.get(lora.FROZEN, {}) | trained)

    def lower(self) -> tuple[jax.stages.Lowered, list[dispatch.Choice]]:
        """The step, `(state, batch, seed_and_step) -> (state, metrics)`, and the attention that it uses."""
        everywhere = NamedSharding(self.mesh, P())
        step = jax.jit(
            self._step,
            donate_argnums=0,
            out_shardings=(self._state_shardings, everywhere),
            compiler_options=dict(compiler.options(self.mesh)),
        )
        batch = self.batch | {key: holder.shapes for key, holder in self._constants.items()}
        with jax.set_mesh(self.mesh), dispatch.recording() as choices:
            return step.lower(self.state, batch, jax.ShapeDtypeStruct((2,), jnp.int32)), choices

    @property
    def _state_shardings(self) -> State:
        return jax.tree.map(lambda x: x.sharding, self.state)

    @property
    def _constants(self) -> dict[str, Any]:
        holders = {"teacher": self.teacher, lora.FROZEN: self.frozen}
        return {key: holder for key, holder in holders.items() if holder and holder.shapes}

    def _flops(self, length: int) -> float:
        per_token = 3 * self.abstract_model.flops_per_token(length) - self.frozen.spared_flops_per_token()
        return self.tokens_per_step * per_token

    def _built_in(self) -> optax.GradientTransformation:
        config, fresh = self.config, None
        if config.init_from and config.train.fresh_rate != 1:
            fresh = parent.fresh(parent.find(config), self.task, self.abstract_model)
        return optimizers.make(config.train, fresh)

    def _new_model(self, seed_and_step: Array) -> Any:
        return self.task.model(self.config.model, _key(seed_and_step, _WEIGHTS))

    def _new_state(self, seed_and_step: Array) -> State:
        _, initial = weights.split(self._new_model(seed_and_step))
        trained = self.frozen.trained(initial, _key(seed_and_step, _ADAPTERS))
        return State(trained, self._optimizer.init(trained))

    def _step(self, state: State, batch: Batch, seed_and_step: Array) -> tuple[State, dict[str, Array]]:
        _, step = seed_and_step
        key = jax.random.fold_in(_key(seed_and_step, _DROPOUT), step)
        loss, gradients = self._gradients(state.weights, batch, key)

        def loss_at(other: Weights) -> Array:  # for an optimiser that searches along a line
            total, weight = self._loss(other, batch, key)
            return total / _nonzero(weight)

        updates, optimizer_state = self._optimizer.update(
            gradients, state.optimizer, state.weights, value=loss, value_fn=loss_at
        )
        chex.assert_trees_all_equal_shapes_and_dtypes(optimizer_state, state.optimizer)
        model = self.model(optax.apply_updates(state.weights, updates), batch)  # type: ignore[arg-type]
        model.project()
        updated = {name: x for name, x in weights.split(model)[1].items() if name in state.weights}
        # No optimiser may decay a parameter that is under `stop_gradient`.
        updated |= {name: state.weights[name] for name in updated if name in self._stopped}

        metrics = {
            "loss": loss,
            "gradient_norm": optax.tree.norm(gradients),
            "weight_norm": optax.tree.norm(updated),
        }
        if self.optimizer is None:  # the rate inside the user's own is not known
            metrics["learning_rate"] = jnp.asarray(optimizers.schedule(self.config.train)(step))
        return State(updated, optimizer_state), metrics

    def _gradients(self, master: Weights, batch: Batch, key: Array) -> tuple[Array, Weights]:
        """The mean loss and its gradient, summed over the parts of the batch one part at a time."""
        parts = self.config.train.accumulate
        working = mixed_precision.working_copy(master, self.config.model.dtype)
        examples = {name: x for name, x in batch.items() if name not in self._constants}
        batch = self.frozen.with_working_copy(batch)

        def of_part(part: Batch, key: Array) -> tuple[Array, Array, Weights]:
            (total, weight), gradients = jax.value_and_grad(self._loss, has_aux=True)(
                working, batch | part, key
            )
            return total, weight, mixed_precision.master_gradients(gradients)

        def add_part(sums: Any, scanned: tuple[Batch, Array]) -> tuple[Any, None]:
            return jax.tree.map(jnp.add, sums, of_part(*scanned)), None

        if parts == 1:
            total, weight, gradients = of_part(examples, key)
        else:  # A part takes every nth example, so that each device keeps its own.
            split = jax.tree.map(lambda x: x.reshape(-1, parts, *x.shape[1:]).swapaxes(0, 1), examples)
            zeros = jnp.zeros(()), jnp.zeros(()), optax.tree.zeros_like(master)
            (total, weight, gradients), _ = jax.lax.scan(
                add_part, zeros, (split, jax.random.split(key, parts))
            )
        scale = 1 / _nonzero(weight)
        return total * scale, optax.tree.scale(scale, gradients)

    def _loss(self, current: Weights, batch: Batch, key: Array) -> tuple[Array, Array]:
        """The task's summed loss, and the weight that it is to be divided by."""
        frozen = {name: x for name, x in current.items() if not optimizers.learns(self.config.train, name)}
        model = self.model(current | jax.lax.stop_gradient(frozen), batch)
        batch = {name: x for name, x in batch.items() if name != lora.FROZEN}
        if self.teacher:
            batch = batch | {"teacher": self.teacher.structure.merge(batch["teacher"])}  # type: ignore[arg-type]
        return self.task.loss(model, batch, key)


def _key(seed_and_step: Array, purpose: int) -> Array:
    seed, _ = seed_and_step
    return jax.random.fold_in(jax.random.key(seed), purpose)


def _nonzero(weight: Array) -> Array:
    return jnp.where(weight > 0, weight, 1.0)


def _check_mesh(config: Config) -> None:
    """An axis that does not divide its dimension would leave devices repeating each other's work."""
    train, model = config.train, config.model
    for what, size, axes in [
        ("train.batch_size / train.accumulate", train.batch_size // train.accumulate, BATCH),
        ("train.length", train.length, (CONTEXT,)),
        ("the number of KV heads", model.num_kv_heads, (TENSOR,)),
        ("model.width", model.width, (FSDP,)),
    ]:
        ways, names = sharding.ways(*axes), " x ".join(f"mesh.{axis}" for axis in axes)
        origin = ". mesh.overflow gives that axis the devices that the batch cannot spread over" * (
            config.mesh.overflow in axes
        )
        require(size % ways == 0, f"{what} is {size}, which {names} = {ways} does not divide{origin}")
