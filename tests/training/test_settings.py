"""Every setting changes an output, or raises."""

import dataclasses
import json

import chex
import jax
import numpy as np
import pytest

from pe_jax import values
from pe_jax.config import loading
from pe_jax.config.sections import Config
from pe_jax.encodings import BLOCK_ENCODINGS, ENCODINGS
from pe_jax.encodings.parse import parse
from pe_jax.encodings.scalings import SCALINGS
from pe_jax.errors import UserError
from pe_jax.models import assembly
from pe_jax.models.config import ModelConfig
from pe_jax.tasks import TASKS
from pe_jax.training.step import Program
from pe_jax.training.trainer import Trainer
from tests import processes, toys
from tests.training.test_step import program

OF_THE_PROGRAM = [
    "seed=1",
    "model.encoding=alibi",
    "model.window=4",
    "model.layers=2",
    "model.width=8",
    "model.heads=4",
    "model.kv_heads=1",
    "model.head_dim=4",
    "model.block=post_norm",
    "model.block=onto_norm",
    "model.attention_scale=2",
    "model.embedding=scaled",
    "model.token_types=2",
    "model.output=transformed",
    "model.logit_soft_cap=3",
    "model.mlp=swiglu",
    "model.mlp_width=8",
    "model.norm=layer",
    "model.norm_epsilon=1e-3",
    "model.bias=true",
    "model.qk_norm=true",
    "model.qk_norm=whole",
    "model.attention_soft_cap=30",
    "model.sinks=true",
    "model.dropout=0.1",
    "model.attention_dropout=0.1",
    "model.init_scale=0.1",
    "model.tie_embeddings=false",
    "model.dtype=bfloat16",
    "model.remat=true",
    "model.attention=xla",
    "train.steps=99",
    "train.batch_size=4",
    "train.length=8",
    "train.accumulate=2",
    "train.learning_rate=1",
    "train.warmup_steps=5",
    "train.decay_to=0.5",
    "train.beta1=0.5",
    "train.beta2=0.5",
    "train.weight_decay=0.5",
    "train.clip=null",
    "train.only=up",
    "train.optimizer=muon",
    "train.schedule=linear",
    "train.epsilon=1e-3",
]
OF_THE_DATA = "data.path=HERE", "data.validation_path=HERE", "data.hold_out_every=3", "data.cache_dir=HERE"
OF_THE_LOOP = [
    "train.log_every=5",
    "train.checkpoint_every=2",
    "train.keep_checkpoints=3",
    "train.keep_every=4",
    "train.tensorboard=true",
    "train.profile=true",
    "eval.every=7",
    "eval.lengths=8",
    "eval.tokens=12",
]
REFUSED = {
    "train.tokens=1k": "takes the place of train.steps",
    "train.length_schedule={13: 32}": "from 2 to the last, 12",
    "data.weights=[1,2]": "data.weights has 2 numbers",
    "model.special_tokens=1,2,3": "an encoder's mask",
    "init_from=nowhere": "init_from=nowhere is not a run",
    "task.name=jsb": "holds no .json file",
    "model.causal=false": "set model.causal=true",
    "data.text_field=body": "data.text_field cannot apply",
    "data.tokenizer=nothing": "the tokenizer nothing is not",
    "data.vocab_size=300": "data.vocab_size is 300, but the tokenizer has 257",
    "data.parser=nothing": "the parser nothing is not",
    "data.tags=shuffled": "data.tags=shuffled needs parsed text",
    "eval.trials=3": "eval.trials cannot apply",
    "eval.also=accuracy": "eval.also.accuracy: ",
    "eval.context=8": "eval.context cannot apply",
    "train.encoding_rate=2": "trains no parameter of an encoding",
    "train.fresh_rate=2": "trains no weight that it adds to a model in init_from",
    "train.encoding_decay=0.1": "train.encoding_decay cannot apply: this run trains no parameter",
    "train.lora=4": "name one in init_from",
    "train.lora_alpha=4": "cannot apply without train.lora",
    "train.lora_full=norms": "cannot apply without train.lora",
    "train.decay_share=0.5": "cannot apply to train.schedule=cosine",
    "train.wandb=a/b": "train.wandb must be a project's name",
    "mesh.overflow=data": "mesh.overflow",
    "mesh.data=2": "the mesh data 2 needs 2 devices",
    "mesh.fsdp=2": "the mesh fsdp 2 needs 2 devices",
    "mesh.context=2": "the mesh context 2 needs 2 devices",
    "mesh.tensor=2": "the mesh tensor 2 needs 2 devices",
}


def test_every_key_is_tried():
    tried = {
        each.partition("=")[0] for each in (*OF_THE_PROGRAM, *OF_THE_DATA, *OF_THE_LOOP, *REFUSED, "run_dir")
    }
    assert tried | {"arm"} == set(values.keys(Config))  # which names a run's row in a report


def traced(function, *arguments):
    """All that a function would compute."""
    found = jax.make_jaxpr(function)(*arguments)
    return f"{found}{[np.asarray(each).tolist() for each in found.consts]}"


def text(tiny, *settings):
    own = program(tiny, "model.encoding=nope", "model.attention=reference", *settings)
    first = own.seed_and_step(0)
    return f"{first}{traced(own._new_state, first)}{traced(own._step, own.state, own.batch, first)}"


@pytest.fixture(scope="module")
def plain(tiny):
    first, second = text(tiny), text(tiny)
    assert first == second
    return first


@pytest.mark.parametrize("setting", OF_THE_PROGRAM)
def test_it_changes_the_program(tiny, setting, plain):
    assert text(tiny, setting) != plain


@pytest.mark.parametrize("setting", OF_THE_DATA)
def test_it_changes_the_data(tiny, setting, tmp_path):
    (tmp_path / "a.txt").write_text("salt and wind")
    before, after = (toys.task(*tiny, *own).dataset for own in ([], [setting.replace("HERE", str(tmp_path))]))
    assert after.folder.parent == tmp_path if "cache_dir" in setting else after.hash != before.hash


def test_they_change_what_the_loop_leaves_and_nothing_is_compiled_twice(tiny, tmp_path, monkeypatch, request):
    traces, so_far = [], {}

    def count(event, seconds, **details):
        traces.extend([details] * event.endswith("jaxpr_to_mlir_module_duration"))

    jax.monitoring.register_event_duration_secs_listener(count)
    request.addfinalizer(lambda: jax.monitoring.unregister_event_duration_listener(count))
    chex.clear_trace_counter()
    monkeypatch.setattr(Program, "_step", chex.assert_max_traces(Program._step, n=1))
    (config,) = loading.load([*tiny, "model.attention=reference", *OF_THE_LOOP, f"run_dir={tmp_path}"]).runs
    Trainer(config, on_metrics=lambda row: so_far.update({row["step"]: len(traces)})).train()
    assert 0 < so_far[7] == len(traces)  # by then it has stepped, saved and evaluated once
    rows = processes.rows(tmp_path)
    assert [row["step"] for row in rows] == [1, 5, 7, 10, 12]
    assert [row["step"] for row in rows if "validation_loss/8" in row] == [7, 12]
    assert sorted(int(path.name) for path in (tmp_path / "checkpoints").iterdir()) == [4, 8, 10, 12]
    assert json.loads((tmp_path / "results/length.json").read_text())[0]["tokens"] == 12
    assert all(any((tmp_path / name).iterdir()) for name in ("tensorboard", "profile"))


@pytest.mark.parametrize("setting", REFUSED)
def test_it_is_refused_where_it_cannot_apply(tiny, setting, monkeypatch):
    monkeypatch.setattr(Program, "lower", lambda _: (None, []))  # which is slow, and refuses none of these
    with pytest.raises(UserError, match=REFUSED[setting]):
        Trainer(loading.load([*tiny, "model.encoding=nope", "model.attention=reference", setting]).runs[0])


def settable(cls):
    return [field for field in dataclasses.fields(cls) if field.metadata != values.BY_LENGTH]


@pytest.mark.parametrize("encoding", ["xpos(centre=9)", "rope(scaling=dynamic(length=9))"])
def test_what_a_model_would_overwrite_is_refused(encoding):
    with pytest.raises(UserError, match="cannot be set"):
        parse(encoding)


def other(table, name, field):
    """A value for an option that is not its default."""
    if (key := f"{name}.{field.name}") in table or field.name in table:
        return table.get(key, table.get(field.name))
    return not field.default if isinstance(field.default, bool) else 2 * field.default


ENCODING_OPTIONS = {
    "length": 40,
    "width": 8,
    "fraction": 0.5,
    "first_layer": 2,
    "site": "additive",
}
ENCODING_OPTIONS |= {
    "rope.layout": "interleaved",
    "hope.layout": "interleaved",
    "layout": "half",
    "kerple.form": "power",
    "form": "centred",
}
ENCODING_OPTIONS |= {
    "of": "learned",
    "scaling": "linear(factor=2)",
    "phase_init": "uniform",
    "magnitude": "relu",
}
ENCODING_OPTIONS |= {"minimum": 0.5, "mlp": "mixed", "residual": "normalised", "reads": "both"}


@pytest.mark.parametrize(
    "name", [x for x in ENCODINGS | BLOCK_ENCODINGS if dataclasses.fields(parse(x)) and x != "drope"]
)
def test_an_encodings_options_change_the_model(name):
    def whole(encoding):
        settings = {"encoding": encoding, "causal": name in ENCODINGS, "tie_embeddings": False}
        config = ModelConfig(layers=layers, width=16, heads=2, attention="reference", **settings)
        return (
            jax.jit(lambda key, x: assembly.transformer(config, 9, length, key)(x))
            .lower(key, np.zeros((1, 24), int))
            .as_text()
        )

    fields, key = settable(parse(name)), jax.random.key(0)
    length = 100 if name == "hope" else 24  # in which more than one of its pairs completes a turn
    layers = 2 if name == "streams" or "first_layer" in [field.name for field in fields] else 1
    found = [name, *(f"{name}({field.name}={other(ENCODING_OPTIONS, name, field)})" for field in fields)]
    assert len(set(map(whole, [name, *found]))) == len(found)


def test_dropes_options_set_its_factor_past_the_original_length():
    scale, one = parse("drope(factor=0.5, original_length=8)"), np.ones(1)
    found = [scale.at_length(length).query({}, one, None, None).item() for length in (4, 8, 32)]
    assert found == pytest.approx([1, 1, 1 + np.log(2)])


SCALING_OPTIONS = {"factor": 3, "original_length": 64, "attention_factor": 2, "keep": 0.5}
SCALING_OPTIONS |= {"short_factor": (3,) * 32, "long_factor": (3,) * 32}


@pytest.mark.parametrize("name", SCALINGS)
def test_a_scalings_options_change_its_frequencies_or_its_amplitude(name):
    fields = settable(SCALINGS[name])
    given = {"original_length": 2048, "short_factor": (1,) * 32, "long_factor": (2,) * 32}
    given = {field.name: given[field.name] for field in fields if field.name in given}

    def whole(**change):
        fixed = [SCALINGS[name](**given | change).at_length(length) for length in (32, 8192)]
        return repr([(each.frequencies(1e4, 32).tolist(), each.amplitude) for each in fixed])

    assert whole() not in [whole(**{field.name: other(SCALING_OPTIONS, name, field)}) for field in fields]


TASK_OPTIONS = {
    "ignore": 0.5,
    "kinds": "span",
    "min_length": 3,
    "max_length": 30,
    "test_length": 50,
    "max_shift": 3,
    "spelling": "compact",
    "held_out": 9,
    "share": 0.9,
}
TASK_OPTIONS |= {
    "source": "fr",
    "target": "fr",
    "subset": "qqp",
    "texts": "other",
    "label": "other",
    "classes": "0,1",
}
TASK_OPTIONS |= {"validation": "b", "test": "c", "region": 300, "gap": 20, "soft_masked": "skip"}


@pytest.fixture(scope="module")
def files(tiny, tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("files"), np.random.default_rng(0)
    for language in ("en", "de", "fr"):
        (folder / f"pairs.{language}").write_text("".join(f"{language}{n}\n" for n in range(20)))
    for name in ("train.tsv", "dev.tsv"):
        rows = [
            "\t".join(
                [f"a{name}{n}", str(n % 2), str(n + 20 * len(name)), *(f"{x}{name}{n}" for x in "bcd"), "0"]
            )
            for n in range(20)
        ]
        (folder / name).write_text(
            "\n".join(["text\tlabel\tother\tsentence\tquestion1\tquestion2\tis_duplicate", *rows])
        )
    (folder / "a.fa").write_text(
        "".join(f">{x}\n{''.join(rng.choice(list('ACGTACGTa'), 3000))}\n" for x in "abc")
    )
    return {
        **dict.fromkeys(("language", "masked", "retrieval"), tiny[:2]),
        **dict.fromkeys(("classify", "glue"), (f"data.path={folder}", tiny[1])),
        "translation": (f"data.path={folder}/pairs", tiny[1]),
        "genome": (f"data.path={folder}/a.fa", "task.region=500", "task.gap=10"),
    }


# One task for each set of options. Those of positions, chat, music and images are in tests/tasks/.
@pytest.mark.parametrize(
    "name",
    list(
        {
            tuple(values.keys(cls.Config)): name
            for name, cls in TASKS.items()
            if name not in ("language", "chat", "jsb", "midi", "image", "compass")
        }.values()
    ),
)
def test_a_tasks_options_change_its_examples_or_its_loss(name, files):
    def whole(*settings):
        task = toys.task(f"task={name}", "train.length=256", *files.get(name, ()), *settings)
        examples = [task.example("train", 0, np.random.default_rng(n)) for n in range(24)]
        facts = task.dataset.hash, task.size("train"), task.size("validation") if name not in files else 0
        batch = {key: x[None] for key, x in examples[0].items()}
        config = ModelConfig("rope", layers=1, causal=name != "masked", attention="reference")
        loss = name in ("translation", "classify") and traced(
            lambda key: task.loss(task.model(config, key), batch, None), jax.random.key(0)
        )
        return repr((facts, loss, [x.tolist() for each in examples for x in each.values()]))

    fields = dataclasses.fields(TASKS[name].Config)[1:]
    settings = [f"task.{field.name}={other(TASK_OPTIONS, name, field)}" for field in fields]
    by_name = ["task.region=null", "task.gap=null", "task.validation=b"]
    found = [whole(), *(whole(*by_name * (x in ("task.validation=b", "task.test=c")), x) for x in settings)]
    assert len(set(found)) == len(found)
