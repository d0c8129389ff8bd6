"""How well does an absolute encoding tell its positions apart? The measures are ours, and ignore its scale."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from matplotlib.figure import Figure
from scipy import special

from pe_jax import options
from pe_jax.digests import sha256_of_examples
from pe_jax.encodings import compose, limits, parse, penorm
from pe_jax.encodings.base import Encoding, Params
from pe_jax.errors import require
from pe_jax.evaluation import plots
from pe_jax.evaluation.base import Job, Progress, Runs, ScaledModelEvaluation, View
from pe_jax.evaluation.loaded import LoadedModel
from pe_jax.models import base as models
from pe_jax.rows import Metric, Rows, Summary

LONGEST = 8192  # all pairs are compared

_MEASURES = "mean_cosine", "adjacent_cosine", "least_distance", "uniformity", "effective_rank"
_PIXELS = 64
_SIZE = 512  # the length and the width of a table that no run has


def evaluate(name: str, encoding: Encoding, params: Params, length: int, width: int) -> Rows:
    """A row for the encoding's table, and before it one for the table that any PeNorm starts from."""
    require(encoding.has("input"), f"{name} has no table of positions")
    require(2 <= length <= LONGEST, f"the length must be from 2 to {LONGEST:,}, not {length}")
    limits.check_length(encoding, length)
    while (
        isinstance(encoding, compose.Composite)
        and sum(found := [part.has("input") for part in encoding.parts]) == 1
    ):
        encoding, params = encoding.parts[found.index(True)], params[str(found.index(True))]
    stages = {"raw": (encoding, params)}
    if isinstance(encoding, penorm.PeNorm):
        stages = {"raw": (encoding.of, params["of"]), "normalised": (encoding, params)}
    zeros, positions = jnp.zeros((1, length, width)), jnp.arange(length)[None]
    return [
        {"run": name, "table": stage, "length": length}
        | measure(np.asarray(each.input(own, zeros, positions)[0], float))
        for stage, (each, own) in stages.items()
    ]


def measure(table: Float[np.ndarray, "length width"]) -> dict:
    """Uniformity is ln mean exp(-2 distance^2), and the effective rank is exp of the singular values' entropy."""
    unit = table / np.maximum(np.linalg.norm(table, axis=1, keepdims=True), 1e-30)
    cosines, sizes = unit @ unit.T, np.linalg.svd(table, compute_uv=False)
    pairs = cosines[np.tri(len(table), k=-1, dtype=bool)]
    shown = np.linspace(0, len(table) - 1, min(len(table), _PIXELS)).round().astype(int)
    return {
        "mean_cosine": pairs.mean(),
        "adjacent_cosine": np.diagonal(cosines, 1).mean(),
        "least_distance": np.sqrt(max(2 - 2 * pairs.max(), 0)),
        "uniformity": np.log(np.exp(4 * pairs - 4).mean()),
        "effective_rank": np.exp(special.entr(sizes / max(sizes.sum(), 1e-30)).sum()),
        "cosines": cosines[np.ix_(shown, shown)].round(3).tolist(),
    }


def plot(rows: Rows) -> Figure:
    """For each run, a heat map of the cosine between positions, before and after any normalisation."""
    runs, stages = plots.distinct(rows, "run"), plots.distinct(rows, "table")
    figure = plots.new(1 + 3.3 * len(runs), 3.2 * len(stages))
    grid = figure.subplots(len(stages), len(runs), squeeze=False)
    for axes in grid.flat:
        axes.set_visible(False)
    for row in rows:
        axes, extent = (
            grid[stages.index(row["table"]), runs.index(row["run"])],
            (0, row["length"], row["length"], 0),
        )
        image = axes.imshow(row["cosines"], cmap="RdBu_r", vmin=-1, vmax=1, extent=extent)
        axes.set(visible=True, xlabel="position")
        axes.set_title(f"{plots.escaped(row['run'])}\n{row['table']}", fontsize="small")
    figure.colorbar(image, ax=grid, label="cosine", shrink=0.8)
    return figure


class Discriminability(ScaledModelEvaluation):
    takes_runs = None

    encoding: tuple[str, ...] | None = options.option(
        "in place of RUN, such as 'penorm,penorm(of=learned, form=centred)'", picks_models=True
    )
    length: int | None = options.count(
        f"of the table (default: a run's training length, or {_SIZE})", least=2, most=LONGEST
    )
    width: int | None = options.count(f"of the table of an --encoding (default: {_SIZE})", most=LONGEST)

    view = View(
        {"run": "", "table": "", "length": ",", **dict.fromkeys(_MEASURES, ".3f")},
        plot,
        Summary(("table",), tuple(map(Metric, _MEASURES))),
    )

    def plan(self, runs: Runs) -> list[Job]:
        require(bool(runs.names) != bool(self.encoding), "name either runs or an --encoding")
        if self.encoding:
            require(
                (self.scaling, self.mesh, self.dtype) == (("none",), None, None),
                "--dtype, --scaling and --mesh need a run",
            )
            return [Job(None, sha256_of_examples(self.length or _SIZE), self._of_encodings)]
        require(not self.width, "--width cannot apply to a run, which has its own")
        return [
            Job(x, sha256_of_examples(self.length or x.train_length), self._of_run)
            for x in runs.models(models.Model)
        ]

    def _of_run(self, loaded: LoadedModel, progress: Progress) -> Rows:
        body, length = loaded.model.body, self.length or loaded.train_length
        return evaluate(
            loaded.name, body.pattern[0].encoding, body.encoding.get_value(), length, body.config.width
        )

    def _of_encodings(self, loaded: None, progress: Progress) -> Rows:
        length, width, rows = self.length or _SIZE, self.width or _SIZE, []
        for text in self.encoding or ():
            encoding = parse.parse(text).at_length(length)
            rows += evaluate(
                text, encoding, encoding.init_input(jax.random.key(0), model_dim=width), length, width
            )
        return rows
