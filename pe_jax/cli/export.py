"""Writes a run or a public model as a folder that transformers loads."""

import logging

from pe_jax.api.models import Runs
from pe_jax.cli import commands
from pe_jax.data import hub
from pe_jax.models.base import Model
from pe_jax.runs import Trained, sources

log = logging.getLogger(__name__)


def main(arguments: commands.Export) -> None:
    source = sources.one(arguments.run, trust_code=arguments.trust_code)
    is_narrow = (
        arguments.dtype or source.stored_dtype()
    ) == "bfloat16"  # so the weights need no more on the way
    runs = Runs([source], "fsdp=-1", scaling=[arguments.scaling], dtype="bfloat16" if is_narrow else None)
    with runs.on_mesh():
        folder = Trained(runs.models(Model)[0]).export(arguments.folder, dtype=arguments.dtype)
    settings = hub.settings(folder / hub.CONFIG)
    advice = " Load it with trust_remote_code=True." * ("auto_map" in settings)
    log.info("Wrote %s to %s, in %s.%s", settings["architectures"][0], folder, settings["dtype"], advice)
