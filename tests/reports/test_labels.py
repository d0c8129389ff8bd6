"""What legends and a report's rows are called."""

import json
import pathlib
import re

import optax
import pytest
import yaml

import pe_jax as pe
from pe_jax import objects
from pe_jax.api import evaluations
from pe_jax.cli import main
from pe_jax.config.names import of_sweep
from pe_jax.evaluation import labels, plots
from pe_jax.evaluation.measures import length
from pe_jax.reports import groups
from pe_jax.runs import optimizers
from tests.evaluation.test_results import ROW, reported, seed
from tests.reports.test_comparing import member

OLD, NEW = "f450e22e1b1b", "0123456789ab"


@pytest.mark.parametrize(
    ("encodings", "names"),
    [
        (["rope", f"my_pe.py@{OLD}:Forgetful"], ["rope", "Forgetful"]),
        (["rope", f"3*my_pe.py@{OLD}:Forgetful(rate=2), nope"], ["rope", "3*Forgetful(rate=2), nope"]),
        ([f"Damped@{OLD}(start=1)", f"Damped@{NEW}@{OLD}"], ["Damped(start=1)", "Damped"]),
        ([f"a.py@{OLD}:Mine", f"b.py@{NEW}:Mine"], ["a.py:Mine", "b.py:Mine"]),
        ([f"a.py@{OLD}:Mine", f"a.py@{NEW}:Mine"], [f"Mine (code={OLD[:6]})", f"Mine (code={NEW[:6]})"]),
        (["rope", f"a.py@{OLD}:rope"], ["rope", "a.py:rope"]),
    ],
)
def test_a_group_is_named_by_its_class_and_other_code_is_never_averaged_with_it(encodings, names):
    members = [member("", number, 1, **{"model.encoding": text}) for text in encodings for number in (0, 1)]
    assert {name: len(seeds) for name, seeds in groups.group(members).items()} == dict.fromkeys(names, 2)


def test_the_arm_of_a_folder():
    runs = [
        "runs/a/seed=1",
        "seed=0,encoding=my_pe.py_Mine + yarn",
        f"encoding=Damped_{OLD},seed=3",
        "seed=2",
    ]
    assert list(labels.arms(runs).values()) == [
        "runs/a",
        "encoding=Mine + yarn",
        "encoding=Damped",
        "all seeds",
    ]


@pytest.mark.parametrize(
    "plot",
    [
        length.plot,
        lambda rows: plots.panels(rows, "tokens", "run", "length", {"loss": "loss"}),
        plots.of_dots("tokens", "loss", None),
    ],
)
def test_the_seeds_of_an_arm_have_one_colour_and_one_entry(plot):
    runs = [f"encoding={name},seed={number}" for name in ("rope", "pope") for number in range(3)]
    figure = plot([ROW | {"run": run} for run in runs])
    colours = [tuple(line.get_color()) for line in figure.axes[0].lines if line.get_marker() == "o"]
    assert colours == [plots.colour(0)] * 3 + [plots.colour(1)] * 3
    entries = [text.get_text() for text in figure.legends[0].texts]
    assert [entry for entry in entries if "=" in entry] == ["encoding=rope", "encoding=pope"]


def test_optimisers_are_named_by_what_differs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    transformations = {
        "adam(learning_rate=0.001)": optax.adam(1e-3),
        "adam(learning_rate=0.01)": optax.adam(1e-2),
        "sgd": optax.sgd(0.1),
        "lion+weight_decay(init_value=0.1)": optax.lion(optax.cosine_decay_schedule(0.1, 9)),
        "lion+weight_decay(init_value=0.2)": optax.lion(optax.cosine_decay_schedule(0.2, 9)),
        "optax": optax.sgd(0.2),  # which was stored with no description
    }
    for number, (name, transformation) in enumerate(transformations.items()):
        config, manifest = (seed(number) / "config.yaml"), tmp_path / f"sweep/seed={number}/run.json"
        text = objects.name(transformation, "optax")
        config.write_text(
            config.read_text().replace("  learning_rate:", f"  optimizer: {text}\n  learning_rate:")
        )
        if name != "optax":
            description = {"optimizer": optimizers.describe(transformation)}
            manifest.write_text(json.dumps(json.loads(manifest.read_text()) | description))
    assert {group for _, group, _, _ in reported()} == {f", optimizer={name}" for name in transformations}


def test_an_evaluation_shows_optimisers_as_a_report_names_them(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rows, figures = [], []
    for number, rate in enumerate([1e-3, 1e-2]):
        text = objects.name(adam := optax.adam(rate), "optax")
        folder = pathlib.Path(seed(number)).rename(f"sweep/optimizer={text.replace('@', '_')}")
        config, manifest = folder / "config.yaml", folder / "run.json"
        config.write_text(
            config.read_text().replace("  learning_rate:", f"  optimizer: {text}\n  learning_rate:")
        )
        description = {"optimizer": optimizers.describe(adam)}
        manifest.write_text(json.dumps(json.loads(manifest.read_text()) | description))
        rows.append(ROW | {"run": f"{folder} + yarn", "variant": "yarn", "targets": str(number)})
    monkeypatch.setattr(evaluations, "measure", lambda *asked: rows)
    monkeypatch.setattr(plots.Picture, "save", lambda picture, figure: figures.append(figure))
    names = [f"sweep/optimizer=adam(learning_rate={rate}) + yarn" for rate in (0.001, 0.01)]

    assert main(["eval", "length", "sweep"]) == 0
    table = capsys.readouterr().out
    assert all(name in table for name in names)
    assert main(["eval", "length", "sweep", "--json"]) == 0
    for returned in (json.loads(capsys.readouterr().out), pe.evaluate("length", "sweep", plot="plot.png")):
        assert [row["run"] for row in returned] == [row["run"] for row in rows]
    assert [[text.get_text() for text in figure.legends[0].texts[:2]] for figure in figures] == [names] * 3


def test_an_evaluation_shows_no_digest_of_an_encoding_or_a_task(tmp_path, monkeypatch, capsys):
    """A digest-like part of a folder's name that stands for no object is left as it is."""
    monkeypatch.chdir(tmp_path)
    expected = {
        ("model.encoding", f"Damped@{NEW}"): "encoding=Damped",
        ("model.encoding", f"Damped@{OLD}"): "encoding=Damped #2",
        ("model.encoding", f"rope+Damped@{OLD[::-1]}(start=1)"): "encoding=rope+Damped(start=1)",
        ("task.name", f"Sorting@{OLD}"): "name=Sorting",
    }
    rows = []
    for number, (key, text) in enumerate(expected):
        (name,) = of_sweep([{key: text}])
        folder = pathlib.Path(seed(number)).rename(f"sweep/{name},path=day_202501021430")
        config = yaml.safe_load((folder / "config.yaml").read_text())
        section, _, field = key.partition(".")
        config[section] = {field: text} if section == "task" else config[section] | {field: text}
        (folder / "config.yaml").write_text(yaml.safe_dump(config))
        rows.append(ROW | {"run": f"{folder} at step {ROW['step']}", "variant": None, "targets": str(number)})
    monkeypatch.setattr(evaluations, "measure", lambda *asked: rows)
    monkeypatch.setattr(plots.Picture, "save", lambda picture, figure: None)

    assert main(["eval", "length", "sweep"]) == 0
    shown = re.findall(r"sweep/(.*),path=day_202501021430 at step", capsys.readouterr().out)
    assert shown == list(expected.values())
