import json

import jax

from pe_jax import cli
from pe_jax.kernels import chips
from pe_jax.training import planning


def test_plan_takes_a_sweep_and_names_its_bounds(monkeypatch, capsys):
    monkeypatch.setattr(planning, "devices", lambda _: jax.devices()[:1])
    monkeypatch.setattr(chips, "specification", lambda _: chips.CARDS["h100"])
    tiny = (
        "model.layers=1",
        "model.width=16",
        "model.attention=reference",
        "train.length=8",
        "--topology=here",
    )
    assert not cli.main(["plan", *tiny, "sweep.model.encoding=[nope,rope]", "sweep.seed=[0,1]", "--json"])
    reports = json.loads(capsys.readouterr().out)
    assert len({report["run"] for report in reports}) == 4
    assert len({report["attention"][0] for report in reports}) == 2
    for report in reports:
        assert report["least_seconds"]["memory_traffic"] == report["memory_traffic"] / 3.35e12 > 0
    assert not cli.main(["plan", *tiny, "model.encoding=nope"])
    assert "is not a timing" in capsys.readouterr().out
