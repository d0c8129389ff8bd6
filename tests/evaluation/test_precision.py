"""An accelerator rounds float32 operands unless the program says not to. The lowered text shows what it says."""

import re

import jax
import numpy as np
import pytest

from pe_jax.evaluation import packing, scoring
from pe_jax.evaluation.measures import classification
from pe_jax.models.config import ModelConfig
from pe_jax.models.heads.classifier import Classifier
from tests import toys

TOKENS = np.ones((2, 16), np.int32)


def precisions(function, *arguments):
    text = jax.jit(function).trace(*arguments).lower(lowering_platforms=("tpu",)).as_text()
    return set(re.findall(r"dot_general.*precision = \[(\w+), ", text))


def test_every_product_of_a_float32_model_is_in_full_precision():
    model, hidden = toys.model(), np.ones((2, 16, 24), np.float32)
    classifier = jax.eval_shape(lambda: Classifier(ModelConfig(layers=1), 9, 16, jax.random.key(0), 2))
    items = {"tokens": TOKENS, "is_separator": TOKENS > 1, "segment_ids": TOKENS}
    assert precisions(scoring._losses, model, TOKENS) == {"HIGHEST"}
    assert precisions(packing._hidden, model, TOKENS, TOKENS) == {"HIGHEST"}
    assert precisions(scoring._head, model, hidden, TOKENS[0], TOKENS[0]) == {"HIGHEST"}
    assert precisions(classification._apply, classifier, items) == {"HIGHEST"}


@pytest.mark.parametrize(("dtype", "chosen"), [("bfloat16", None), ("float32", "default")])
def test_bfloat16_and_a_users_own_choice_are_left_alone(dtype, chosen):
    with jax.default_matmul_precision(chosen):
        assert precisions(scoring._losses, toys.model(dtype=dtype), TOKENS) == {"DEFAULT"}
