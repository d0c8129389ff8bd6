"""Every preset that is meant for a CPU runs, with its own model and task, on real data if there is any."""

import os
import re

import jax
import pytest

from pe_jax.config import loading
from pe_jax.models import sharding
from pe_jax.training.step import Program
from pe_jax.training.trainer import Trainer
from tests import processes, toys

BOOKS, TREES = "data.path={data}/books/[37][46][58].txt.gz", "data.path={data}/ud/en_ewt-ud-dev.conllu"
SHORT = "eval.tokens=128"
LEAGUE = "league", "canon_hybrid", "pope_hybrid"
TEXT = "ablations", "extrapolation", "hybrid", "lm_small", "lm_tiny", "quickstart", *LEAGUE
PROBLEMS = "content_indexing", "indirect_indexing", "position_indexing", "length_tasks", "parity_odd"

SMALL = {
    **{name: [BOOKS, SHORT, "eval.lengths=128"] for name in TEXT},
    **{name: ["task.held_out=16"] for name in PROBLEMS},
    **{name: [TREES, "data.parser=null", SHORT] for name in ("sipe_decoder", "sipe_encoder")},
    "compass": ["task.examples=64", "task.held_out=16"],
    "image": ["data.path={images}"],
    "three_streams": [BOOKS, SHORT],
    "finetune": ["init_from={run}", BOOKS, SHORT, "task.name=language", "eval.trials=10"],
    "drope": ["init_from={run}", BOOKS, SHORT, "task.name=language"],
    "heal": ["init_from={run}", BOOKS, SHORT],
    "attention_transfer": ["init_from={teacher}", BOOKS, SHORT],
    "flip_flop": [],
    "glue": ["init_from={run}", "task.subset=cola", "data.path={data}/glue/CoLA"],
    "genome": ["data.path={data}/genome/grch37*", SHORT],
    "jsb": ["data.path={data}/jsb/Jsb16thSeparated.json", SHORT],
    "midi": ["data.path={data}/midi/Bach", SHORT],
    "translation": [
        "data.path={data}/multi30k/val",
        "data.validation_path={data}/multi30k/test_2016_flickr",
        SHORT,
    ],
}


def test_every_other_preset_is_for_accelerators():
    assert set(SMALL) == {
        name for name in loading.presets() if not re.search(r"_(paper|base|\d+[mk])$", name)
    }


@pytest.fixture(scope="module")
def data(request, tmp_path_factory):
    if os.environ.get("PE_JAX_DATA"):
        return request.getfixturevalue("data_dir")
    from tests import stand_ins

    return stand_ins.write(tmp_path_factory.mktemp("data"))


@pytest.mark.slow
@pytest.mark.parametrize("name", SMALL)
def test_it_runs(name, data, tiny, tmp_path, tmp_path_factory):
    """The last run of a sweep trains for a step, and each other encoding's loss is traced."""
    places = {"data": data, "run": processes.ROOT / "tests/stored/format-1/run"}
    places["images"] = toys.images(tmp_path_factory.mktemp("images"))
    if name == "attention_transfer":  # which cannot match the stored run's encoding
        places["teacher"] = folder = tmp_path_factory.mktemp("teacher")
        Trainer(
            loading.load([*tiny, "model.encoding=rope", "train.steps=1", f"run_dir={folder}"]).runs[0]
        ).train()
    settings = [
        name,
        "train.steps=1",
        "seed=0",
        f"run_dir={tmp_path}",
        *(x.format(**places) for x in SMALL[name]),
    ]
    if "init_from={run}" in SMALL[name]:
        settings += ["model.encoding=rope"] * (name != "drope") + ["data.parser=null"]
    *others, last = loading.load(settings).runs
    for config in {config.model.encoding: config for config in others}.values():
        program = Program(config, config.make_task(), sharding.make_mesh(config.mesh))
        jax.eval_shape(program.task.loss, program.abstract_model, program.batch, None)
    Trainer(last).train()
    assert [step for step, _ in processes.losses(last.run_dir)] == ([0, 1] if last.init_from else [1])
