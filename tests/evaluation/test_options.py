import numpy as np
import pytest

import pe_jax as pe
from pe_jax import evaluation
from pe_jax.evaluation import EVALUATIONS
from pe_jax.evaluation.measures import retrieval
from pe_jax.evaluation.measures.length import Length
from tests.evaluation.test_rows import toy_models


@pytest.mark.parametrize("written", ["16,1k", " 1024 , 16", "16,16,1K", [1024, 16], np.array([16, 1024])])
def test_every_spelling_of_an_option_is_one_value(written):
    chosen = Length.of({"lengths": written, "tokens": "1e3", "scaling": "yarn", "mesh": "data=1"})
    assert chosen.recorded() == {"lengths": (16, 1024), "tokens": 1000}
    assert chosen.settings() == "--lengths 16,1k --tokens 1000"


def test_a_default_is_recorded_but_not_shown_and_a_path_is_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    chosen = retrieval.Retrieval.of({"trials": "10", "tasks": "SPAN", "depths": "1,0.5", "data": "none"})
    assert chosen.recorded()["trials"] == 10
    assert chosen.settings() == f"--tasks span --depths 0.5,1 --data {tmp_path}/none"


@pytest.mark.parametrize(
    ("name", "run", "options", "message"),
    [
        ("lenght", "decoder", {}, "did you mean 'length'"),
        ("length", "decoder", {"token": 3}, "did you mean 'tokens'"),
        ("length", [], {}, "needs a run"),
        ("theorem", "decoder", {}, "takes no run"),
        ("blimp", "decoder", {}, "blimp needs --data"),
        ("length", "decoder", {"lengths": []}, "--lengths is empty"),
        ("length", "decoder", {"tokens": "1e9"}, "--tokens must be from 1 to 16,777,216"),
        ("perplexity", "decoder", {"data": "a", "split": "test"}, "not both"),
        ("perplexity", "solver", {"length": 10**9}, "--length must be from 1 to 4,194,304"),
        ("retrieval", "solver", {"lengths": 10**9}, "--lengths must be from 1 to 4,194,304"),
        ("retrieval", "solver", {"lengths": "4096k"}, "150 problems would take 629,145,600 tokens"),
        ("retrieval", "solver", {"trials": 10**5}, "6,000,000 problems, and the limit is 131,072"),
        ("mass", "solver", {"length": "4096k", "sequences": 64}, "the limit is 134,217,728"),
        ("accuracy", "solver", {"longest": 10**4, "problems": 10**6}, "the limit is 134,217,728"),
        ("translation", "translator", {"beams": 10**9}, "from 1 to 256"),
        ("theorem", [], {"lengths": 10**5, "samples": 10**4}, "the limit is 134,217,728"),
        ("discriminability", [], {"encoding": "sinusoidal", "width": 10**6}, "from 1 to 8,192"),
    ],
)
def test_a_mistake_or_an_absurd_size_is_refused_before_any_work(name, run, options, message, tmp_path):
    with toy_models(tmp_path), pytest.raises(pe.UserError, match=message):
        pe.evaluate(name, run, **options)


def test_every_whole_number_has_a_limit():
    for name in EVALUATIONS:
        kind = evaluation.named(name)
        assert kind.name() == name
        for key, option in kind.declared().items():
            assert option.bounds or "int" not in str(option.annotation), f"{name} --{key}"
