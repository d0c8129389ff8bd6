import itertools
import json
import random

import jax
import numpy as np
import pytest
import sacrebleu
from sacrebleu.significance import PairedTest
from scipy import special

from pe_jax.cli import main
from pe_jax.config import loading
from pe_jax.data.prepared.dataset import Split
from pe_jax.data.readers import aligned
from pe_jax.data.tokenizers import Bytes
from pe_jax.errors import UserError
from pe_jax.evaluation.measures import translation
from pe_jax.models import weights
from pe_jax.models.config import ModelConfig
from pe_jax.models.decoding import beam
from pe_jax.models.heads.translator import Translator
from pe_jax.tasks.translation import references as written
from pe_jax.training.trainer import Trainer
from tests import toys


def corpus(folder, sources, targets, name="train"):
    for language, lines in {"en": sources, "de": targets}.items():
        (folder / f"{name}.{language}").write_text("\n".join(lines))
    return "task=translation", f"data.path={folder / name}", "data.tokenizer=bytes"


def translator(encoding, vocab_size=3, length=4):
    config = ModelConfig(
        encoding=encoding, layers=2, width=16, heads=2, attention="reference", tie_embeddings=False
    )
    structure, shapes = weights.split(
        jax.eval_shape(lambda: Translator(config, vocab_size, length, jax.random.key(0)))
    )
    rng = np.random.default_rng(1)
    return structure.merge(
        {n: jax.numpy.asarray(0.6 * rng.standard_normal(x.shape, np.float32)) for n, x in shapes.items()}
    )


def test_unequal_files_are_refused_with_both_counts_and_blank_lines_keep_the_alignment(tmp_path):
    corpus(tmp_path, ["a", "b", "c", ""], ["x", "y"])
    with pytest.raises(UserError, match=r"train.en has 3 lines and .*train.de has 2"):
        list(aligned.read(aligned.files(str(tmp_path / "train"), "en", "de")))
    corpus(tmp_path, ["a\rb", "", "c", "", ""], ["x", "y", "z\r"])
    assert list(aligned.read(aligned.files(str(tmp_path / "train"), "en", "de"))) == [
        ("a b", "x"),
        ("c", "z"),
    ]
    with pytest.raises(UserError, match=r"there is no .*train\.fr"):
        aligned.files(str(tmp_path / "train"), "en", "fr")


def test_references_are_kept_as_written(tmp_path, monkeypatch):
    monkeypatch.setattr(Bytes, "decode", lambda self, tokens: "changed")
    task = toys.task(*corpus(tmp_path, ["a", "b", "c"], ["x", "Ein  Hund", "z"]))
    own, tokenizer = task.dataset.splits["validation"], task.dataset.tokenizer
    assert written(own, tokenizer) == ["Ein  Hund"]
    assert written(task.held_out(str(tmp_path / "train"), tokenizer), tokenizer) == ["x", "Ein  Hund", "z"]
    with pytest.raises(UserError, match="prepared without its references"):
        written(Split(own.columns, own.offsets), tokenizer)


def test_real_files(data_dir):
    assert len(list(aligned.read(aligned.files(str(data_dir / "multi30k/val"), "en", "de")))) == 1014


def test_packed_pairs_have_the_smoothed_loss_that_they_have_alone(tmp_path):
    pairs = {"gull": "moewe", "held": "out", "sea": "see", "a": "ein", "far too long for this": "x"}
    task = toys.task(*corpus(tmp_path, pairs, pairs.values()), "train.length=16")
    model, example = translator("t5+rope", 257, 16), task.example("train", 0, None)
    total, count = jax.jit(task.loss)(model, {name: x[None] for name, x in example.items()}, None)
    expected, run = 0, jax.jit(lambda *inputs: model.logits(model(*inputs)))
    for source in ("gull", "sea", "a"):
        rows = [
            np.pad(x, (0, 16 - len(x)))[None]
            for text in (source, pairs[source])
            for d in [toys.document(text)]
            for x in (d, np.ones_like(d))
        ]
        for logits, target in zip(
            special.log_softmax(run(*rows)[0], axis=-1), [*pairs[source].encode(), 256], strict=False
        ):
            expected -= 0.9 * logits[target] + 0.1 * logits.mean()
    assert (task.size("train"), count, total) == (1, 14, pytest.approx(expected, rel=1e-4))


@pytest.mark.parametrize("encoding", ["learned+pope", "learned+alibi+window(2)"])
def test_a_wide_beam_finds_the_best_of_all_translations(encoding):
    model, search = translator(encoding), beam.Search(beams=8, penalty=6)
    sources = [np.array(tokens) for tokens in ([0, 1], [0, 2, 1, 1], [0, 2, 2])]
    every = [list(tokens) for n in range(4) for tokens in itertools.product([1, 2], repeat=n)]
    inputs = np.array([np.pad([0, *tokens], (0, 3 - len(tokens))) for tokens in every])
    run, best = jax.jit(lambda *arguments: jax.nn.log_softmax(model.logits(model(*arguments)))), []
    for source in sources:
        padded = [
            np.tile(np.pad(x, (0, 4 - len(x))), (len(every), 1)) for x in (source, np.ones_like(source))
        ]
        found = np.asarray(run(*padded, inputs, np.ones_like(inputs)))
        scores = [
            row[range(len(t) + 1), [*t, 0]].sum() / ((6 + len(t)) / 6) ** 6
            for row, t in zip(found, every, strict=True)
        ]
        best.append(every[np.argmax(scores)])
    assert beam.translate(model, sources, 0, search) == best
    assert max(map(len, best)) > 1


def test_an_unlikely_ending_never_wins_for_being_early(monkeypatch):
    monkeypatch.setattr(
        Translator, "logits", lambda self, hidden: jax.numpy.zeros((len(hidden), 1, 9)).at[..., 0].set(-1)
    )
    assert len(beam.translate(translator("learned", 9), [np.array([0, 1])], 0, beam.Search(2))[0]) == 3


def test_a_translation_may_be_as_long_as_any_in_training_and_a_cut_one_is_counted(monkeypatch, caplog):
    def spell_the_position(self, tokens, info, caches):  # the ending comes after 40 tokens
        return jax.nn.one_hot(1 * (info.positions != 40), 16), caches

    monkeypatch.setattr("pe_jax.models.transformer.Transformer.run", spell_the_position)
    monkeypatch.setattr(Translator, "encode", lambda self, tokens, _: jax.nn.one_hot(tokens, 16))
    monkeypatch.setattr(Translator, "logits", lambda self, hidden: 30 * hidden[..., :3])
    monkeypatch.setattr(beam.log, "handlers", [caplog.handler])
    sources = [np.array([0, 1])]
    for length, size, cut in [(48, 40, 0), (36, 35, 1)]:
        found = beam.translate(model := translator("rope", length=length), sources, 0, beam.Search(1))
        assert (found, beam.count_cut(model, sources, found)) == ([[1] * size], cut)
        assert ("1 of 1 translations did not end" in caplog.text) == cut


def test_the_encoders_phases_are_kept_in_range_too():
    model = translator("pope")
    model.project()
    phases = [x for name, x in weights.split(model)[1].items() if name.endswith(".phase")]
    assert [float(x.max()) for x in phases] == [0, 0]


def test_scores_and_intervals_agree_with_sacrebleus():
    rng = random.Random(0)
    references = [" ".join(rng.choices("abcdefgh", k=12)) for _ in range(60)]
    systems = {
        name: [" ".join(w if rng.random() < kept else "z" for w in r.split()) for r in references]
        for name, kept in [("a", 0.7), ("b", 0.9)]
    }
    rows = translation.compare(
        [row | {"run": name} for name, own in systems.items() for row in translation.score(own, references)]
    )
    theirs = PairedTest(
        list(systems.items()), {"BLEU": sacrebleu.BLEU()}, [references], test_type="bs", n_jobs=1
    )()[1]["BLEU"]
    assert [row["score"] for row in rows[::2]] == pytest.approx([each.score for each in theirs])
    assert [row["score_margin"] for row in rows[::2]] == pytest.approx([each.ci for each in theirs], rel=0.15)
    assert rows[2]["difference"] > rows[2]["difference_margin"] > 0
    assert "nw:2" in rows[1]["signature"]


def test_a_translator_learns_and_translates(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = {"sea": "see", "gull": "moewe", "salt": "salz"}
    settings = (
        *corpus(tmp_path, ["sea", "held", *[*words] * 3], ["see", "out", *[*words.values()] * 3]),
        "model.encoding=penorm",
        "model.attention=reference",
    )
    small = (
        "model.layers=1",
        "model.width=32",
        "model.init_scale=0.2",
        "train.length=16",
        "train.batch_size=4",
    )
    assert (
        main(["train", *settings, *small, "train.steps=120", "train.learning_rate=1e-2", "run_dir=run"]) == 0
    )
    capsys.readouterr()
    assert main(["generate", "run", "--prompt=salt\n\ngull"]) == 0
    assert capsys.readouterr().out == "salz\n\nmoewe\n"
    corpus(tmp_path, ["sea", "gull", "salt"], ["see", "moewe!", "salz!"], "test")  # the first was trained on
    assert main(["eval", "translation", "run", "--data=test", "--json"]) == 0
    row = json.loads(capsys.readouterr().out)[1]
    expected = sacrebleu.corpus_chrf(["moewe", "salz"], [["moewe!", "salz!"]], word_order=2).score
    assert (row["sentences"], row["score"]) == (2, pytest.approx(expected))
    assert main(["eval", "discriminability", "run"]) == 0
    Trainer(loading.load(["init_from=run", "run_dir=tuned"]).runs[0])._first_state()
    assert main(["generate", "run", "--prompt=sea", "--top-k=2"]) == main(["eval", "length", "run"]) == 2
