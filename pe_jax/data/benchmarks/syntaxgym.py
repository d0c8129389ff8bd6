"""SyntaxGym's test suites: sentences in regions, and predictions about their surprisals (Hu et al. 2020)."""

from typing import NamedTuple

from etils import epath

from pe_jax.data import text
from pe_jax.data.benchmarks import formulas
from pe_jax.data.readers import records
from pe_jax.data.readers.records import Record
from pe_jax.errors import UserError, require

Regions = dict[int, str]  # by number. Each has the space before it, so that they join into the sentence.
Item = dict[str, Regions]  # by condition


class Suite(NamedTuple):
    name: str
    metric: str  # how a region's surprisal follows from its tokens': "sum" or "mean"
    predictions: list[formulas.Formula]
    items: list[Item]


def read(pattern: str) -> list[Suite]:
    """The suites in a file, folder or glob of JSON."""
    suites: dict[str, Suite] = {}
    for path in records.files(pattern, ".json"):
        suite = _suite(path)
        require(suite.name not in suites, f"{path}: the suite {suite.name} is in an earlier file too")
        suites[suite.name] = suite
    return list(suites.values())


def _suite(path: epath.Path) -> Suite:
    suite = Record(text.read_json(path), str(path))
    meta = Record(suite.get("meta", dict), f"{path}, meta")
    metric = meta.words("metric").strip().lower()
    require(metric in ("sum", "mean"), f"{path}: the metric {metric!r} is not supported; sum and mean are")
    predictions = [_formula(record) for record in suite.each("predictions")]
    needed = sorted({region for formula in predictions for region in formula.regions}, key=str)

    def item(record: Record) -> Item:
        listed = record.each("conditions")
        conditions = {each.words("condition_name").strip(): _regions(each) for each in listed}
        require(len(conditions) == len(listed), f"{record.where}: two conditions have the same name")
        for name, number in needed:
            require(name in conditions, f"{record.where}: a prediction needs the condition {name!r}")
            require(
                number is None or number in conditions[name],
                f"{record.where}: a prediction needs region {number} of {name!r}",
            )
        return conditions

    return Suite(
        meta.words("name").strip(), metric, predictions, [item(each) for each in suite.each("items")]
    )


def _formula(record: Record) -> formulas.Formula:
    formula = record.content if isinstance(record.content, str) else record.words("formula")
    try:
        return formulas.parse(formula)
    except UserError as error:
        raise UserError(f"{record.where}: {error}") from None


def _regions(condition: Record) -> Regions:
    listed = condition.each("regions")
    contents = {each.get("region_number", int): each.get("content", str).strip() for each in listed}
    require(len(contents) == len(listed), f"{condition.where}: two regions have the same number")
    regions: Regions = {}
    for number, content in sorted(contents.items()):
        follows_space = any(regions.values()) and content and content[0] not in ",.;:!?"
        regions[number] = f" {content}" if follows_space else content
    return regions
