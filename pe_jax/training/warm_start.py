"""A run's first state: new weights, or those of the model that `init_from` names."""

import logging
from collections.abc import Callable

import jax

from pe_jax import storage
from pe_jax.data.prepared.fingerprints import Fingerprints
from pe_jax.errors import require
from pe_jax.models import inheritance, weights
from pe_jax.runs import adapted, run
from pe_jax.training import parent
from pe_jax.training.step import Program, State

log = logging.getLogger(__name__)

# These change what a model computes without changing the shape of any weight.
_MUST_MATCH = (
    "layers",
    "heads",
    "num_kv_heads",
    "head_width",
    "width",
    "mlp",
    "norm",
    "bias",
    "block",
    "embedding",
    "special_tokens",
    "tie_embeddings",
)


def plan(program: Program) -> Callable[[], State]:
    """What makes the first state. A source that does not fit raises now, and its weights load only later.

    The optimiser starts afresh. So do the parameters of an encoding that the source's layer does not have,
    which are zeros if that switches it off. Documents that the source was trained on leave the task's held-out splits.
    """
    name = program.config.init_from
    if name is None:
        return program.initial_state
    source = parent.find(program.config)
    folder = storage.path(program.config.run_dir)
    has_begun = (
        run.is_run(folder) and run.Run(folder).step is not None
    )  # with the tokenizer that it has stored
    require(
        has_begun or source.tokenizer().content == program.task.dataset.tokenizer.content,
        f"init_from={name} has another tokenizer than this run's data",
    )
    require(source.folder is None or source.step is not None, f"{name} has no checkpoint yet")
    old, new = source.abstract_model(), program.abstract_model
    for key in (*_MUST_MATCH, "hidden_width"):
        theirs, ours = (getattr(model.body.config, key) for model in (old, new))
        require(theirs == ours, f"init_from={name} has {key} {theirs}, and this run's model has {ours}")
    same = (
        len({(model.has_source, bool(model.body.pattern[0].encoding.stream_width)) for model in (old, new)})
        == 1
    )
    require(same, f"init_from={name} has another kind of block than this run's model")
    if "tags" in old.body.token_inputs and "tags" in new.body.token_inputs:
        known = source.syntax, program.task.dataset.syntax
        theirs, ours = ("{tags} tags from {identity}".format(**each or {}) for each in known)
        if theirs != ours:
            log.warning("init_from=%s learned on %s, and this run has %s.", name, theirs, ours)

    data = program.task.dataset
    if inherited := source.trained_on(but=data.hash):
        program.task.dataset = data.after(Fingerprints.joined(inherited), f"init_from={name}")

    def first_state() -> State:
        state = program.initial_state()
        before, after = parent.offered(source, program.task), inheritance.places(new)
        for verb, names in [("starts afresh", after.keys() - before), ("drops", before.keys() - after)]:
            if kinds := sorted({name.rpartition("encoding.")[2].lstrip("0123456789.") for name in names}):
                log.info("  From %s, this run %s: %s", name, verb, ", ".join(kinds))

        def copy(fresh: weights.Weights, loaded: weights.Weights) -> weights.Weights:
            return inheritance.overwritten(fresh, new, loaded, before)

        shardings = jax.tree.map(lambda x: x.sharding, program.state.weights)
        with jax.set_mesh(program.mesh):
            held = adapted.lossless(source) if program.frozen.shapes else source  # which may halve its memory
            loaded = weights.split(held.model(program.mesh).suited_to(new))[1]
            return state._replace(weights=jax.jit(copy, out_shardings=shardings)(state.weights, loaded))

    return first_state
