"""Image folders, the made-up images, their model, and `resolution`."""

import json
import shutil
import struct
import zlib

import jax
import numpy as np
import pytest
from etils import epath
from PIL import Image

import pe_jax as pe
from pe_jax.cli import main
from pe_jax.data import images
from pe_jax.models import weights
from pe_jax.models.config import ModelConfig
from pe_jax.models.heads.vision import ImageClassifier
from pe_jax.tasks import compass
from tests import toys

SMALL = {"task.size": [8, 12], "train.length": 6, "model.layers": 1, "model.width": 16, "model.heads": 2}
SMALL |= {
    "train.steps": 20,
    "train.batch_size": 8,
    "train.learning_rate": 0.02,
    "model.attention": "reference",
}


def task(folder, *settings):
    return toys.task("task=image", f"data.path={folder}", "task.size=[8, 12]", "train.length=6", *settings)


def labels(own):
    return {x: [int(own.example(x, n)["labels"]) for n in range(own.size(x))] for x in own.dataset.splits}


def test_each_class_is_held_out_in_turn_and_no_copy_crosses(tmp_path):
    folder = toys.images(tmp_path / "a", ("train", "ship"))
    for stray in (".DS_Store", "ship/Thumbs.db", "ship/._00.png", "labels.txt"):
        (folder / stray).write_text("x")
    assert task(folder).classes == ("ship", "train")
    assert labels(task(folder)) == {"train": [0] * 10 + [1] * 10, "validation": [0, 0, 1, 1]}
    Image.open(folder / "ship/05.png").save(folder / "ship/01.png", "BMP")
    assert labels(task(folder))["validation"] == [0, 1, 1]
    assert labels(task(folder, "task.classes=[train, ship]"))["validation"] == [1, 0, 0]


def test_published_splits_are_kept(tmp_path):
    for name, count in {"Train": 3, "val": 2, "test": 1}.items():
        toys.images(tmp_path / name, count=count)
    assert labels(task(tmp_path)) == {"train": [0, 0, 0, 1, 1, 1], "validation": [0, 0, 1, 1], "test": [0, 1]}
    prepared = task(task(tmp_path).dataset.folder)
    assert (prepared.classes, labels(prepared)) == (("cat", "dog"), labels(task(tmp_path)))
    toys.images(tmp_path / "val", ["bird"])
    with pytest.raises(pe.UserError, match=r"\['bird'\], which its training images lack"):
        labels(task(tmp_path))
    toys.images(tmp_path / "extra")
    with pytest.raises(pe.UserError, match="is in none"):
        labels(task(tmp_path))


def test_images_as_people_save_them(tmp_path):
    grey = np.random.default_rng(0).integers(255, size=(8, 12), dtype=np.uint8)
    grey[0, :2] = 255, 0
    plain, turned = Image.fromarray(grey), Image.Exif()
    turned[274] = 6
    clear = np.dstack([grey % 255] * 3 + [np.where(grey == 255, 0, 255).astype(np.uint8)])
    forms = {
        "grey.png": (plain, {}),
        "palette.gif": (plain.convert("P"), {}),
        "deep.png": (Image.fromarray(grey.astype(np.uint16) * 257), {}),
        "cmyk.tif": (plain.convert("CMYK"), {}),
        "clear.png": (Image.fromarray(clear), {}),
        "sideways.png": (Image.fromarray(np.rot90(grey)), {"exif": turned}),
        "wide.bmp": (Image.fromarray(np.pad(grey, [(0, 0), (3, 3)])), {}),
    }
    for name, (image, options) in forms.items():
        image.save(tmp_path / name, **options)
        np.testing.assert_array_equal(
            images.read(epath.Path(tmp_path / name), (8, 12)), np.dstack([grey] * 3), name
        )


@pytest.mark.parametrize(
    ("training", "held_out"),
    [
        ("train/{}/a", "eval/{}/a"),
        ("Training/{}/a", "Held-Out/{}/a"),
        ("seg_train/seg_train/{}/a", "seg_val/seg_val/{}/a"),
        ("photos/train/{}/a", "photos/valid/{}/a"),
        ("{}/train/a", "{}/val/a"),
        ("{}/a", "holdout/{}/a"),
        ("{}/train_", "{}/val_"),
    ],
)
def test_a_splits_folder_is_never_a_class(tmp_path, training, held_out):
    classes, rng = ("cat", "test_tube"), np.random.default_rng(0)
    for pattern, count in {training: 3, held_out: 2}.items():
        for name in classes:
            for number in range(count):
                (path := tmp_path / f"{pattern.format(name)}{number}.png").parent.mkdir(
                    parents=True, exist_ok=True
                )
                Image.fromarray(rng.integers(256, size=(8, 12), dtype=np.uint8)).save(path)
    assert task(tmp_path).classes == classes
    assert labels(task(tmp_path)) == {"train": [0, 0, 0, 1, 1, 1], "validation": [0, 0, 1, 1]}


def test_a_split_with_no_classes_is_refused_and_a_train_may_be_a_class(tmp_path):
    with pytest.raises(pe.UserError, match=r"test/00\.png has no class"):
        labels(task(toys.images(tmp_path / "flat", ("cat", "dog", "test"))))
    for name in ("train", "val"):
        toys.images(tmp_path / "divided" / name, ("bullet_train", "ship", "train"), 2)
    assert task(tmp_path / "divided").classes == ("bullet_train", "ship", "train")


@pytest.mark.parametrize(
    ("dtype", "step", "offset"),
    [("u2", 1, 0), ("u2", 16, 0), ("u2", 257, 0), ("u2", 4, 30_000), ("i4", 8, -1024)],
)
def test_deep_images_keep_their_contrast_and_their_brightness(tmp_path, dtype, step, offset):
    rng, expected = np.random.default_rng(0), []
    for name, (low, high) in {"bright": (128, 255), "dark": (0, 63)}.items():
        (tmp_path / name).mkdir()
        for number in range(3):
            grey = rng.integers(low, high, (8, 12))
            grey[0, :2] = low, high
            Image.fromarray((grey * step + offset).astype(dtype)).save(tmp_path / name / f"{number}.tif")
            expected += [grey] * (number != 1)
    made = task(tmp_path)
    for number, grey in enumerate(expected):
        np.testing.assert_allclose(made.example("train", number)["images"][..., 0], grey, atol=1)


def test_a_deep_image_that_would_be_blank_is_refused(tmp_path):
    ramp = np.arange(96).reshape(8, 12)
    for name, step in {"wide": 600, "narrow": 1}.items():
        (tmp_path / name).mkdir()
        for number in range(2):
            Image.fromarray((ramp * step + number).astype("u2")).save(tmp_path / name / f"{number}.png")
    with pytest.raises(pe.UserError, match=r"narrow/0\.png has values from 0 to 95, and would be blank"):
        labels(task(tmp_path))

    def chunk(kind, content):
        return len(content).to_bytes(4) + kind + content + zlib.crc32(kind + content).to_bytes(4)

    def colour(step):  # Pillow cannot write 16 bits a channel
        rows = b"".join(b"\0" + (row.repeat(3) * step).astype(">u2").tobytes() for row in ramp)
        header = chunk(b"IHDR", struct.pack(">IIBBBBB", 12, 8, 16, 2, 0, 0, 0))
        content = b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
        (tmp_path / "colour.png").write_bytes(content)
        return images.read(epath.Path(tmp_path / "colour.png"), (8, 12))

    np.testing.assert_array_equal(colour(257)[..., 0], ramp)
    with pytest.raises(pe.UserError, match="16 bits a colour"):
        colour(16)


@pytest.mark.parametrize(
    ("name", "keep", "message"),
    [
        ("cat/x.JPG", 0, "x.JPG is not an image"),
        ("cat/x.png", 99, "x.png: .*truncated"),
        ("x.png", None, "no class"),
    ],
)
def test_a_bad_file_is_named(name, keep, message, tmp_path):
    toys.images(tmp_path, count=3)
    (tmp_path / name).write_bytes((tmp_path / "cat/00.png").read_bytes()[:keep])
    with pytest.raises(pe.UserError, match=message):
        labels(task(tmp_path))


@pytest.mark.parametrize("size", [(16, 16), (24, 40), (72, 72)])
def test_only_the_step_from_red_to_blue_tells_a_compass_class(size):
    for number, (label, step) in enumerate(compass.STEPS.items()):
        cells = compass.draw((0, number), label, 4, size)[::4, ::4] >= 160
        assert cells.sum(axis=(0, 1)).tolist() == [size[0] * size[1] // 16 // 12] * 3
        np.testing.assert_array_equal(np.argwhere(cells[..., 0]) + step, np.argwhere(cells[..., 2]))


def test_the_options_of_compass_change_its_data():
    def made(*settings):
        own = toys.task("task=compass", "task.examples=8", "task.held_out=8", *settings)
        return own.dataset.hash

    changes = "task.examples=9", "task.held_out=9", "task.patch=2", "task.size=28"
    assert len({made(), *map(made, changes)}) == 5


def model(encoding, **options):
    """With seeded weights, and no initialiser to compile."""
    config = ModelConfig(encoding, causal=False, layers=1, width=16, heads=2, attention="reference")
    made = jax.eval_shape(
        lambda: ImageClassifier(config, (8, 12), jax.random.key(0), patch=4, classes=3, **options)
    )
    (structure, shapes), rng = weights.split(made), np.random.default_rng(0)
    return structure.merge({name: rng.normal(0, 0.4, x.shape).astype("f4") for name, x in shapes.items()})


def test_patches_have_their_rows_and_columns_as_coordinates():
    """Distances alone cannot tell an image from one with its patches mirrored, or transposed."""
    cells = np.random.default_rng(1).integers(255, size=(2, 3, 3), dtype=np.uint8)
    forms = cells, cells[:, ::-1], cells[:, [1, 0, 2]], cells.swapaxes(0, 1)
    call, own = jax.jit(ImageClassifier.__call__), model("axial_alibi")
    plain, mirrored, shuffled, transposed = (call(own, x.repeat(4, 0).repeat(4, 1)[None]) for x in forms)
    np.testing.assert_allclose([mirrored, transposed], [plain, plain], atol=1e-5)
    assert np.abs(shuffled - plain).max() > 1e-4


@pytest.mark.peer
def test_a_table_is_resized_as_torch_does_it():
    torch, own = pytest.importorskip("torch"), model("learned+axial_rope", class_token=True)
    old, new = (x.body.encoding.get_value()["0"]["table"] for x in (own, own.at_size((20, 16))))
    cells = torch.tensor(old[1:].reshape(1, 2, 3, 16)).permute(0, 3, 1, 2)
    cells = torch.nn.functional.interpolate(cells, (5, 4), mode="bicubic", align_corners=False)
    np.testing.assert_allclose(
        new, np.vstack([old[:1], cells.permute(0, 2, 3, 1).reshape(20, 16)]), atol=1e-5
    )


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"train.length": 7}, "set train.length=6"),
        ({"model.causal": True}, "model.causal=false"),
        ({"model.encoding": "sipe"}, "is for text"),
        ({"task.size": 10}, "multiple of task.patch"),
        ({"task.classes": ["cat"]}, "two classes or more"),
    ],
)
def test_bad_settings_are_refused(setting, message, tmp_path):
    settings = SMALL | {
        "data.path": str(toys.images(tmp_path / "a", count=2)),
        "run_dir": str(tmp_path / "run"),
    }
    with pytest.raises(pe.UserError, match=message):
        pe.train("image", settings | setting)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    settings = {"data.path": str(toys.images(folder / "data", ("007", "no"))), "run_dir": str(folder / "run")}
    return pe.train(
        "image", SMALL | settings | {"model.encoding": "learned+axial_rope", "task.class_token": True}
    )


def test_a_folder_is_learned_and_scored_at_other_sizes(run, tmp_path):
    assert run.metrics[-1]["validation_accuracy"] == 1
    rows = pe.evaluate("resolution", run, sizes=[16], plot=tmp_path / "plot.png")
    assert [(x["coordinates"], x["width"], x["items"]) for x in rows] == [
        ("extended", 24, 4),
        ("rescaled", 24, 4),
    ]
    assert rows[0]["loss"] != rows[1]["loss"]
    data = run.directory.parent / "data"
    pixels = np.stack([Image.open(data / name / f"{n:02}.png") for name in ("007", "no") for n in (1, 11)])
    scores = jax.jit(lambda model, x: jax.nn.log_softmax(model(x)))(run.module, pixels)
    assert rows[0]["loss"] == pytest.approx(-np.asarray(scores)[range(4), [0, 0, 1, 1]].mean(), abs=1e-5)
    with pytest.raises(pe.UserError, match="cannot be cut into patches of 4"):
        pe.evaluate("resolution", run, sizes=[10])


@pytest.mark.slow
def test_a_run_goes_on_at_another_size_and_outlives_its_folder(run, capsys, tmp_path):
    settings = {"init_from": str(run.directory), "task.size": [16, 24], "train.length": 24, "train.steps": 1}
    larger = pe.train(None, settings | {"run_dir": str(tmp_path / "run"), "train.learning_rate": 1e-9})
    for name, expected in weights.split(run.module.at_size((16, 24)))[1].items():
        np.testing.assert_allclose(larger.params[name], expected, atol=1e-6)

    data = run.directory.parent / "data"
    shutil.move(data, tmp_path / "moved")
    with pytest.raises(pe.UserError, match="other sizes need the images"):
        pe.evaluate("resolution", run)
    capsys.readouterr()
    assert main(["eval", "resolution", str(run.directory), "--sizes", "8", "--limit", "3", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == pe.evaluate("resolution", run.directory, sizes=8, limit=3)
    assert pe.report(run, out=tmp_path / "report")
    shutil.move(tmp_path / "moved", data)
