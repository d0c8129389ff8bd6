"""Saves a model's maps of attention on the user's text, as a picture and as arrays."""

import logging

from pe_jax import storage, values
from pe_jax.api.models import Runs
from pe_jax.cli import commands, common
from pe_jax.cli.eval import default_picture
from pe_jax.data.readers import music
from pe_jax.errors import require
from pe_jax.evaluation import plots
from pe_jax.evaluation.show import maps
from pe_jax.models.language import LanguageModel

log = logging.getLogger(__name__)


def main(arguments: commands.Attention) -> None:
    require((arguments.text is None) != (arguments.text_file is None), "give either --text or --text-file")
    plot, arrays = (name and storage.path(name) for name in (arguments.plot, arguments.arrays))
    require(not arrays or arrays.suffix == ".npz", f"--arrays must name an .npz file, not {arrays}")
    if plot:
        plots.check_name(plot)
    runs = Runs(arguments.runs, None, arguments.trust_code, values.split(arguments.scaling))
    with runs.on_mesh():
        source = runs.one(LanguageModel)
        if arguments.text_file is not None:
            text = music.read_text(storage.path(arguments.text_file), source.tokenizer())
        else:
            text = common.checked(arguments.text or "", "--text")
        found = maps.of_text(source.load(), text, arguments.layers, arguments.heads)
    if arrays:
        storage.write(arrays, maps.arrays(found))
        log.info("Saved the weights, of shape %s, to %s", list(found.weights.shape), arrays)
    if plot or not arrays:
        options = text, arguments.layers, arguments.heads, arguments.scaling
        picture = plots.Picture(plot) if plot else default_picture(arguments.runs, "attention", options)
        picture.save(maps.plot(found))
        log.info("Saved the plot to %s", picture.path)
