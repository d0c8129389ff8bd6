"""What a model makes of the user's own files: maps of attention, a score for each document, and music."""

import functools
import json
import re

import numpy as np
import pytest
import symusic
from etils import epath
from scipy import special

import pe_jax as pe
from pe_jax.cli import main
from pe_jax.data.readers import chorales, fasta, midi, music
from pe_jax.data.tokenizers import Bytes
from pe_jax.evaluation.show import maps
from pe_jax.models import capture
from pe_jax.runs import Trained, sources
from tests import oracle, toys

TOKENIZERS = {"text": Bytes, "dna": fasta.tokenizer, "midi": midi.tokenizer, "jsb": chorales.tokenizer}
TUNE = [
    (0, 480, 60),
    (480, 240, 64),
    (480, 960, 48),
    (1920, 480, 67),
    (4080, 120, 72),
]  # start, length, pitch


@functools.cache
def model(name):
    options = {"layers": 2, "window": (3, None)} if name == "text" else {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(toys, "VOCAB", TOKENIZERS[name]().vocab_size)
        return toys.model(attention="reference", **options)


class Toy(sources.ModelSource):
    train_length = 16

    def __init__(self, name):
        self.name = name

    def tokenizer(self):
        return TOKENIZERS[self.name]()

    def abstract_model(self):
        return model(self.name)

    def model(self, mesh):
        return model(self.name)


@pytest.fixture(autouse=True)
def _toys_here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sources, "find", lambda name, **options: [Toy(name)])
    (track := symusic.Track()).notes = [symusic.Note(*note, 79) for note in TUNE]
    score = symusic.Score(480)
    score.tracks, score.tempos = [track], [symusic.Tempo(0, 75)]
    score.dump_midi(tmp_path / "tune.mid")


def notes(score):
    scale = 480 / score.ticks_per_quarter
    return sorted(
        (x.time * scale, x.duration * scale, x.pitch) for track in score.tracks for x in track.notes
    )


def test_each_layers_weights_are_the_softmax_of_its_rotated_products(tmp_path):
    run, text = Trained(Toy("text")), "$a_b$ \u00e9\n"
    tokens = run.encode(text)[None]
    found, lag = np.stack(list(run.attention(tokens))), np.subtract.outer(*[np.arange(10)] * 2)
    for own, layer, window in zip(found, capture.layers(run.module, tokens), (3, 99), strict=True):
        q, k = (
            np.array([[oracle.rotate(head, t) for head in heads] for t, heads in enumerate(np.asarray(x[0]))])
            for x in (layer.inputs.q, layer.inputs.k)
        )
        logits = np.einsum("thd,shd->hts", q, k.repeat(2, axis=1)) / np.sqrt(6)
        expected = special.softmax(np.where((lag >= 0) & (lag < window), logits, -np.inf), axis=-1)
        np.testing.assert_allclose(own[0], expected, atol=1e-5)

    assert main(["attention", "text", "--text", text, "--layers=1", "--heads=3,0", "--arrays=a.npz"]) == 0
    with np.load(tmp_path / "a.npz") as saved:
        np.testing.assert_allclose(saved["weights"], found[1:, 0, [0, 3]], atol=1e-6)
        assert saved["tokens"].tolist() == ["<256>", *"$a_b$ ", "<195>", "<169>", "\n"]
    panels = run.plot_attention(text, layers=[0], heads=[1, 2]).axes[:2]
    assert [axes.get_title() for axes in panels] == ["head 1", "head 2"]
    np.testing.assert_allclose(panels[1].images[0].get_array(), found[0, 0, 2].clip(min=0.01), atol=1e-6)


def test_one_strong_weight_shows_in_a_long_map():
    (weights := np.zeros((1, 1, 1000, 1000), np.float32))[0, 0, 999, 3] = 1
    image = maps.plot(maps.Maps(weights, ["a"] * 1000, [0], [0])).axes[0].images[0].get_array()
    assert np.argwhere(image == 1).tolist() == [[len(image) - 1, 0]]


def test_a_variant_is_scored_beside_its_reference(tmp_path):
    whole = "ACGTTGCAAGGCTTAACCGGTA"
    sequences = {
        "ref": whole,
        "copy": whole.lower(),
        "G9T": whole[:9] + "T" + whole[10:],
        "gap": "ACGTACNNGGCA",
    }
    (tmp_path / "v.fa").write_text(
        "".join(f">{name} x\r\n{x[:5]}\r\n{x[5:]}\r\n" for name, x in sequences.items())
    )

    def likelihood(bases):
        tokenizer = fasta.tokenizer()
        runs = (tokenizer.opened(tokenizer.encode(run)) for run in bases.split("NN"))
        return -sum(toys.losses(model("dna"), run).sum() for run in runs)

    rows = pe.evaluate("documents", "dna", data="v.fa", reference="ref")
    expected = {name: likelihood(bases) - likelihood(whole) for name, bases in sequences.items()}
    assert {row["document"]: row["log_ratio"] for row in rows} == pytest.approx(expected, abs=1e-3)
    assert (rows[0]["log_likelihood"], rows[3]["bytes"]) == (pytest.approx(likelihood(whole), rel=1e-5), 10)
    assert abs(expected["G9T"]) > 0.1


def test_documents_are_named_by_their_id_or_their_file_and_long_ones_slide(tmp_path):
    (tmp_path / "a/b").mkdir(parents=True)
    records = [{"id": 7, "text": "tide"}, {"text": "salt"}, {"name": "long", "text": "gull " * 8}]
    (tmp_path / "a/b/r.jsonl").write_text("\n".join(map(json.dumps, records)))
    (tmp_path / "a/t.txt").write_text("gull " * 8)
    rows = pe.evaluate("documents", "text", data=tmp_path / "a")
    assert [(x["document"], x["tokens"]) for x in rows] == [
        ("7", 4),
        ("b/r.jsonl:2", 4),
        ("long", 40),
        ("t.txt", 40),
    ]
    tokens, windows = toys.document("gull " * 8), [(0, 16), (8, 8), (16, 8), (24, 8)]
    expected = sum(toys.losses(model("text"), tokens[n : n + 17])[-count:].sum() for n, count in windows)
    assert rows[3]["log_likelihood"] == pytest.approx(-expected, rel=1e-5)


@pytest.mark.parametrize("name", ["midi", "jsb"])
def test_a_tune_survives_being_read_and_written(name):
    run = Trained(Toy(name))
    for bars, count in [(None, 5), (2, 4), (1, 3)]:
        run.write_midi(run.read_midi("tune.mid", bars=bars), "out.mid", tempo_of="tune.mid")
        score = symusic.Score("out.mid")
        sounding = [
            {(t, p) for s, d, p in own for t in range(int(s), int(s + d), 120)}
            for own in (notes(score), TUNE[:count])
        ]
        assert sounding[0] == sounding[1]
        assert name == "jsb" or notes(score) == TUNE[:count]
        assert score.tempos[0].qpm == pytest.approx(75)


def test_crossing_voices_keep_their_tracks(tmp_path):
    run, text = Trained(Toy("jsb")), "60 64 55 48 60 rest 57 48"
    run.write_midi(text, "out.mid")
    assert run.read_midi("out.mid") == text


@pytest.mark.parametrize("name", ["midi", "jsb"])
def test_any_tokens_make_a_whole_file(name):
    tokenizer, rng = TOKENIZERS[name](), np.random.default_rng(0)
    for size in range(0, 300, 7):
        text = tokenizer.decode(rng.integers(tokenizer.vocab_size, size=size))
        assert all(
            start >= 0 for start, _, _ in notes(symusic.Score.from_midi(music.written(text, tokenizer)))
        )


def test_real_performances_keep_their_tokens(data_dir):
    tokenizer = midi.tokenizer()
    text = music.read(epath.Path(min((data_dir / "midi").rglob("*.mid"))), tokenizer, 8)
    epath.Path("out.mid").write_bytes(music.written(text, tokenizer))
    again = music.read(epath.Path("out.mid"), tokenizer)
    chords = [
        [sorted(re.findall(r"Bar|Pitch_\d+ Velocity_\d+|^\d+", part)) for part in each.split("Position_")]
        for each in (text, again)
    ]
    assert chords[0] == chords[1] and len(chords[0]) > 30


def test_generate_continues_a_midi_file(capsys):
    options = "--prompt-file=tune.mid", "--bars=1", "--tokens=8", "--samples=2", "--temperature=1"
    assert main(["generate", "jsb", *options, "--out=more.mid", "--json"]) == 0
    run = Trained(Toy("jsb"))
    for number, row in enumerate(json.loads(capsys.readouterr().out), 1):
        assert row["prompt"] == run.read_midi("tune.mid", bars=1)
        found = notes(symusic.Score(f"more-{number}.mid"))
        assert found[0] == TUNE[0]
        assert {str(pitch) for start, _, pitch in found if start >= 1920} == set(row["text"].split()) - {
            "rest"
        }


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("attention text", "give either --text or --text-file"),
        ("attention text --text a --layers 2", "layers must be from 0 to 1"),
        ("attention text --text a --arrays a.npy", "an .npz file"),
        (f"attention text --text {'a' * 9000}", "pick some layers or heads"),
        ("generate text --prompt-file tune.mid", "needs a model of music"),
        ("generate text --out a.mid", "needs a model of music"),
        ("generate midi --out a.wav", "must name a .mid file"),
        ("generate midi --prompt-file tune.mid --out ./tune.mid", "would replace the prompt"),
        ("generate midi --prompt-file cut.mid", "not a whole MIDI file"),
        ("generate midi --prompt-file none.mid", "does not exist"),
        ("generate midi --bars 2", "needs a MIDI file"),
        ("eval documents dna --data a.fa --reference rf", "did you mean 'ref'"),
        ("eval documents dna --data a.fa", "the document n has no token"),
        ("eval documents dna --data a.fa --text-field x", "cannot apply"),
        ("eval documents text --data a.jsonl", "two documents are named 1"),
    ],
    ids=lambda text: text[:40],
)
def test_mistakes(command, message, tmp_path, capsys):
    (tmp_path / "cut.mid").write_bytes((tmp_path / "tune.mid").read_bytes()[:30])
    (tmp_path / "a.fa").write_text(">ref\nACGT\n>n\nNNN\n")
    (tmp_path / "a.jsonl").write_text('{"id": 1, "text": "a"}\n' * 2)
    assert main(command.split()) == 2
    assert message in capsys.readouterr().err
