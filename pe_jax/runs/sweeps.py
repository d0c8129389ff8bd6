"""A sweep's directory, which remembers the order of its runs. Every table then has the same first run."""

from collections.abc import Iterable, Sequence

from etils import epath

from pe_jax import storage
from pe_jax.errors import require

FORMAT = 1
MANIFEST = ".pe-jax-sweep.json"


def record_order(folder: epath.Path, runs: Sequence[epath.Path]) -> None:
    """Keeps the order of these runs. If they are only a part of the sweep, those that are new go last."""
    names = [_name(run, folder) for run in runs if folder in (run, run.parent)]
    earlier = recorded(folder)
    if not set(earlier) <= set(names):
        names = list(dict.fromkeys([*earlier, *names]))
    if len(names) > 1 and names != earlier:
        storage.write_json(folder / MANIFEST, {"format": FORMAT, "runs": names})


def in_order(folder: epath.Path, runs: Iterable[epath.Path]) -> list[epath.Path]:
    """The runs in the order that was recorded. Any others follow, in the order that they were given."""
    places = {name: place for place, name in enumerate(recorded(folder))}
    return sorted(runs, key=lambda run: places.get(_name(run, folder), len(places)))


def _name(run: epath.Path, folder: epath.Path) -> str:
    """A run that grew into a sweep is the sweep's own folder."""
    return "." if run == folder else run.name


def recorded(folder: epath.Path) -> list[str]:
    """The names of the runs, in order, whether or not they have started. A dot names the folder itself."""
    path = folder / MANIFEST
    names = storage.read_manifest(path, FORMAT, "runs")["runs"] if path.exists() else []
    is_whole = isinstance(names, list) and all(isinstance(name, str) for name in names)
    require(is_whole, f"{path} is damaged: delete it")
    return names
