import gzip
import itertools
import json
import re
import shutil
import struct

import numpy as np
import pytest
import symusic

from pe_jax.data.readers import midi
from pe_jax.errors import UserError
from tests import toys

CHORALE = [[65, 60, 57, 53], [72, -1, 55, 52]]


def documents(task, split):
    own, decode = task.dataset.splits[split], task.dataset.tokenizer.decode
    return [decode(own.tokens[start:stop]) for start, stop in itertools.pairwise(own.offsets)]


def chorales(path, **changes):
    path.write_text(json.dumps({"train": [CHORALE], "valid": [CHORALE[:1]], "test": [CHORALE[1:]]} | changes))
    return toys.task("task=jsb", f"data.path={path}")


def test_the_published_chorales(data_dir):
    task, published = (
        toys.task("task=jsb", f"data.path={data_dir}/jsb"),
        data_dir / "jsb/Jsb16thSeparated.json",
    )
    for key, split, count in [("train", "train", 229), ("valid", "validation", 76), ("test", "test", 77)]:
        expected = [
            " ".join(str(int(p)) for p in np.ravel(c)) for c in json.loads(published.read_text())[key]
        ]
        assert len(expected) == count
        if split == "test":
            del expected[69]  # training has over a fifth of it
        assert [text.replace("rest", "-1") for text in documents(task, split)] == expected
    other = toys.task("task=jsb", f"data.path={data_dir}/jsb/jsb-chorales-16th.json")
    assert len(other.dataset.splits["test"].tokens) == 76 + 4 * (18_900 - 196)
    assert task.vocab_size == 90


def test_a_step_always_has_four_voices(tmp_path):
    assert documents(chorales(tmp_path / "a.json", test=[[[60.0], []]]), "test") == ["60" + " rest" * 7]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"valid": [CHORALE, [[60], [200]]]},
            r"valid[1][1]: a pitch is from 21 to 108, or -1 for a rest, not 200",
        ),
        ({"test": [[[60.5]]]}, "not 60.5"),
        ({"test": [[[[60]]]]}, "not [60]"),
        ({"test": [[[60] * 5]]}, "test[0][0]: a step is a list of up to 4"),
        ({"train": [[]]}, "train[0]: a chorale is a list of steps"),
        ({"valid": None}, "'valid' must be a list"),
    ],
)
def test_a_damaged_chorale_is_named(tmp_path, changes, message):
    with pytest.raises(UserError, match=rf"a\.json.*{re.escape(message)}"):
        _ = chorales(tmp_path / "a.json", **changes).dataset


def perform(path, *pitches, is_drum=False):
    score = symusic.Score(480)
    for number, pitch in enumerate(pitches):  # each on a track of its own
        score.tracks.append(symusic.Track(program=number, is_drum=is_drum))
        score.tracks[-1].notes.append(symusic.Note(480 * number, 240, pitch, 63))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(score.dumps_midi())
    return path


def pitches(task, split):
    return [[int(p) for p in re.findall(r"Pitch_(\d+)", text)] for text in documents(task, split)]


def test_tracks_merge_into_remi(tmp_path):
    for number in range(3):
        perform(tmp_path / f"{number}.MID", 60 + number, 70)
    (tmp_path / "notes.txt").write_text("not music")
    note = "Velocity_63 Duration_0.4.8"
    assert documents(toys.task("task=midi", f"data.path={tmp_path}"), "validation") == [
        f"Bar_None Position_0 Pitch_61 {note} Position_8 Pitch_70 {note}"
    ]


@pytest.mark.parametrize(
    ("head", "gap"),
    [("composer,title,midi_performance", ","), ("My list\n\nComposer; Title; MIDI performance\n ", "; ")],
)
def test_performances_of_one_piece_share_a_split(tmp_path, head, gap):
    rows = [
        gap.join([["Dvořák", "DVOR\u030cÁK."][n // 4], f'"Etude, no. {n % 4}"', f"{n}.mid"]) for n in range(8)
    ]
    (tmp_path / "metadata.csv").write_text("\n".join([head, *rows]))
    for number in range(8):
        perform(tmp_path / f"{number}.mid", 60 + number)
    task = toys.task("task=midi", f"data.path={tmp_path}")
    assert (pitches(task, "validation"), pitches(task, "test")) == ([[61], [65]], [[62], [66]])


@pytest.mark.parametrize(
    ("catalogue", "prefix", "path"),
    [
        ("metadata.csv", "set/midi/", "set/midi"),
        ("set/midi/metadata.csv", "", "."),
        ("set/meta/list.csv.gz", "midi/", "set/midi"),
        ("set/metadata.csv", "", "link"),
    ],
)
def test_the_catalogue_is_found_wherever_it_is(tmp_path, catalogue, prefix, path):
    for number in range(8):
        perform(tmp_path / f"data/set/midi/{number}.mid", 60 + number)
    (tmp_path / "data" / catalogue).parent.mkdir(exist_ok=True)
    rows = "composer,title,midi_performance" + "".join(f"\nLiszt,{n % 4},{prefix}{n}.mid" for n in range(8))
    (tmp_path / "data" / catalogue).write_bytes(
        (gzip.compress if "gz" in catalogue else bytes)(rows.encode())
    )
    (tmp_path / "link").symlink_to(tmp_path / "data/set/midi")
    task = toys.task("task=midi", f"data.path={tmp_path / (path if path == 'link' else 'data/' + path)}")
    assert (pitches(task, "validation"), pitches(task, "test")) == ([[61], [65]], [[62], [66]])
    other = task.held_out(str(tmp_path / "data/set/midi/[01].mid"), task.dataset.tokenizer)
    trained = task.dataset.splits["train"].fingerprints()[np.array([False, False, True, False])]  # 4.mid
    assert other.fingerprints().within(trained).tolist() == [True, False]


def test_a_note_that_is_never_released_is_kept(tmp_path):
    events = bytes(
        [0, 0x90, 60, 63, 120, 0x90, 62, 63, 120, 0x80, 62, 0, 0, 0x90, 60, 63, 120, 0xFF, 0x2F, 0]
    )
    head = b"MThd" + struct.pack(">IHHH", 6, 0, 1, 480) + b"MTrk" + struct.pack(">I", len(events))
    (path := tmp_path / "a.mid").write_bytes(head + events)
    (piece,) = midi.read([path], [midi.Entry("a")])
    found = re.findall(r"Pitch_(\d+) \S+ Duration_0.(\d)", midi.tokenizer().decode(piece.tokens))
    assert found == [("60", "6"), ("62", "2"), ("60", "2")]  # in eighths of a beat, to the track's end


def test_maestros_own_splits_hold_even_for_one_of_its_folders(tmp_path):
    rows = [f"A,B{n},{split},2004/{n}.midi" for n, split in enumerate(["test", "train", "validation"])]
    catalogue = tmp_path / "maestro-v3.0.0.csv"
    catalogue.write_text("\n".join(["canonical_composer,canonical_title,split,midi_filename", *rows]))
    for number in range(3):
        perform(tmp_path / f"2004/{number}.midi", 60 + number)
    assert pitches(toys.task("task=midi", f"data.path={tmp_path}/2004"), "test") == [[60]]
    with pytest.raises(UserError, match="publishes its own splits"):
        _ = toys.task("task=midi", f"data.path={tmp_path}", "data.hold_out_every=5").dataset
    catalogue.write_text(catalogue.read_text() + "\nA,B")
    with pytest.raises(UserError, match=r"csv, line 5: 2 fields, for 4 columns"):
        _ = toys.task("task=midi", f"data.path={tmp_path}").dataset


@pytest.mark.parametrize(
    "damage", [lambda whole: b"", lambda whole: whole[:-9], lambda whole: b"RIFF" + whole]
)
def test_a_damaged_midi_file_is_named(tmp_path, damage):
    path = perform(tmp_path / "a.mid", 60, 62)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(UserError, match=r"a\.mid is not a whole MIDI file"):
        _ = toys.task("task=midi", f"data.path={path}").dataset


def test_drums_alone_and_too_few_pieces_are_refused(tmp_path):
    with pytest.raises(UserError, match="has no notes that a piano can play"):
        _ = toys.task("task=midi", f"data.path={perform(tmp_path / 'a.mid', 40, is_drum=True)}").dataset
    with pytest.raises(UserError, match="leaves nothing for the validation split"):
        _ = toys.task("task=midi", f"data.path={perform(tmp_path / 'b.mid', 40)}").dataset


def test_transposing_tokens_is_transposing_the_music_and_stays_on_the_keyboard(tmp_path):
    def tokens(shift):
        (piece,) = midi.read([perform(tmp_path / "a.mid", 23 + shift, 64 + shift)], [midi.Entry("a")])
        return piece.tokens

    rng, symbols = np.random.default_rng(0), midi.tokenizer()
    found = {tuple(midi.transposed(tokens(0), symbols, 3, rng)) for _ in range(60)}
    assert found == {tuple(tokens(shift)) for shift in range(-2, 4)}


def test_real_performances_keep_their_notes(data_dir, tmp_path):
    shutil.copytree(data_dir / "midi/Bach", tmp_path / "Bach")
    shutil.copy(data_dir / "midi/metadata.csv", tmp_path)
    task = toys.task("task=midi", f"data.path={tmp_path}")
    notes = sum(symusic.Score(path).note_num() for path in tmp_path.rglob("*.mid"))
    kept = sum(len(own) for split in task.dataset.splits for own in pitches(task, split))
    assert 0.995 * notes <= kept <= notes  # MidiTok merges notes that quantising makes identical
    windows = {tuple(task.example("train", 0, np.random.default_rng(n))["tokens"]) for n in range(5)}
    assert len(windows) > 1
