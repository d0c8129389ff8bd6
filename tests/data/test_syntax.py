import itertools
import random

import pytest

from pe_jax import storage
from pe_jax.data import syntax
from pe_jax.data.readers import conllu
from pe_jax.errors import UserError


def by_the_direct_rule(heads):
    """The tags from each word's dependants, with no tree built."""
    tags = [None] * (2 * len(heads) - 1)

    def below(word):
        return [word] + [x for d, h in enumerate(heads, 1) if h == word for x in below(d)]

    for word, head in enumerate(heads, 1):
        top = "r" if 0 < head < word else "l"
        left, right = ([d for d, h in enumerate(heads, 1) if h == word and (d > word) == s] for s in (0, 1))
        tags[2 * word - 2] = "r" if left else "l" if right else top
        for d in left:
            tags[2 * max(below(d)) - 1] = ("r" if d != left[0] else "l" if right else top) + "R"
        for d in right:
            tags[2 * min(below(d)) - 3] = ("l" if d != right[-1] else top) + "L"
    return tags


def is_projective(heads):
    """No two arcs cross, counting the one to the root."""
    arcs = [sorted(arc) for arc in enumerate(heads, 1)]
    return not any(a < c < b < d for (a, b), (c, d) in itertools.permutations(arcs, 2))


def ancestors(heads, word):
    return [heads[word - 1], *ancestors(heads, heads[word - 1])] if word else []


@pytest.mark.parametrize(
    ("heads", "tags"),
    [
        ([0], "l"),
        ([2, 0, 4, 2], "l lR r lL l rR r"),
        ([2, 0, 5, 5, 2, 8, 8, 2], "l lR r lL l rR l rR r lL l rR l rR r"),
    ],
)
def test_published_trees(heads, tags):
    assert syntax.hexatags(heads) == tags.split()
    assert syntax.heads_of(tags.split()) == heads


def test_random_trees_lift_and_round_trip():
    rng = random.Random(0)
    for _ in range(300):
        order = rng.sample(range(1, (size := rng.randint(1, 12)) + 1), size)
        heads = [rng.choice(order[: order.index(word)] or [0]) for word in range(1, size + 1)]
        lifted = syntax.lift(heads)
        assert is_projective(lifted)
        assert (lifted == heads) == is_projective(heads)
        assert all(head in ancestors(heads, word) for word, head in enumerate(lifted, 1))
        assert syntax.hexatags(lifted) == by_the_direct_rule(lifted)
        assert syntax.heads_of(syntax.hexatags(lifted)) == lifted


def test_any_tags_give_a_tree_or_a_message():
    valid = 0
    for tags in itertools.product(*[syntax.TERMINAL, syntax.NON_TERMINAL[:4]] * 3, syntax.TERMINAL):
        try:
            assert syntax.hexatags(syntax.heads_of(tags))
            valid += 1
        except UserError as error:
            assert "tag" in str(error)
    assert valid == 5 * 2**3  # the binary trees of four leaves, with a label at each node


def test_a_sentence_may_be_deeper_than_pythons_stack():
    assert syntax.heads_of(syntax.hexatags(chain := list(range(3000)))) == chain


@pytest.mark.parametrize(
    ("heads", "message"),
    [
        ([], "one root"),
        ([0, 0], "one root"),
        ([0, 3, 2], "cycle"),
        ([0, 5], "head 5"),
        ([3, 0, 2, 1], "lift it"),
    ],
)
def test_what_is_no_projective_tree_is_refused(heads, message):
    with pytest.raises(UserError, match=message):
        syntax.hexatags(heads)


@pytest.mark.parametrize(
    ("name", "least", "most"),
    [
        ("en_ewt-ud-train.conllu.gz", 0.01, 0.025),
        ("en_ewt-ud-dev.conllu", 0.01, 0.025),
        ("en_ewt-ud-test.conllu", 0.01, 0.025),
        ("grc_perseus-ud-test.conllu", 0.61, 0.64),
    ],
)
def test_every_real_tree_round_trips(data_dir, name, least, most):
    changed = []
    for sentence in conllu.read(storage.path(data_dir / "ud" / name)):
        lifted = syntax.lift(sentence.heads)
        assert syntax.heads_of(syntax.hexatags(lifted)) == lifted
        changed.append(lifted != sentence.heads)
        if name.startswith("grc"):
            assert is_projective(lifted)
            assert changed[-1] != is_projective(sentence.heads)
    assert least < sum(changed) / len(changed) < most
