"""Saving and loading, of a few numbers in place of a model."""

import contextlib
import gc
import threading

import jax
import jax.numpy as jnp
import psutil
import pytest

from pe_jax import storage
from pe_jax.config.sections import TrainConfig
from pe_jax.errors import RunError, UserError
from pe_jax.runs import checkpoints
from tests.processes import no_room


def items(step):
    return {"weights": {"x": jnp.full(3, step, jnp.float32)}}


def save(folder, *steps, **options):
    with contextlib.closing(checkpoints.Saver(folder, TrainConfig(**options))) as saver:
        for step in steps:
            saver.save(step, items(step))


def newest(folder):
    step, loaded = checkpoints.load_newest(folder, items(0))
    assert loaded["weights"]["x"].tolist() == [step] * 3
    return step


@pytest.mark.parametrize("saves", [20, pytest.param(500, marks=pytest.mark.slow)])
def test_threads_and_descriptors_are_flat(tmp_path, saves):
    counts = []
    with contextlib.closing(checkpoints.Saver(storage.path(tmp_path), TrainConfig())) as saver:
        for step in range(1, saves + 1):
            saver.save(step, items(step))
            if step % (saves // 4) == 0:
                while saver._response is not None:
                    saver.poll()
                gc.collect()
                counts.append((threading.active_count(), psutil.Process().num_fds()))
    print(counts)
    assert all(now <= first + 3 for first, now in zip(counts[0], counts[-1], strict=True)), counts
    assert checkpoints.steps(storage.path(tmp_path)) == [saves - 1, saves]


def test_a_folder_may_have_odd_characters_and_links(tmp_path):
    (tmp_path / "a/b").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "a/b")
    name = "${x} ][*?#%41|é:'\"\n~"
    save(storage.path(tmp_path / "link/.." / name), 1, 2, 3)
    assert checkpoints.steps(storage.path(tmp_path / "a" / name)) == [2, 3]
    assert newest(storage.path(tmp_path / "a" / name)) == 3


@pytest.mark.parametrize("name", ["runs\\one", "stray\udce9", "logs:", "run[1]"])
def test_a_folder_that_orbax_would_misread_is_refused_even_as_the_working_one(tmp_path, monkeypatch, name):
    (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / name)
    with pytest.raises(UserError, match="rename it"):
        checkpoints.place(storage.path("run"))


def test_a_save_that_fails_is_one_error_with_no_traceback(tmp_path, monkeypatch, caplog, capfd):
    async def full(*_, **__):
        raise OSError("No space left on device")

    save(folder := storage.path(tmp_path), 1)
    monkeypatch.setattr("orbax.checkpoint._src.path.async_path.rename", full)
    with pytest.raises(RunError, match=r"saving a checkpoint .* No space left"):
        save(folder, 2, 3, keep_checkpoints=1)
    assert not caplog.records
    assert "Traceback" not in capfd.readouterr().err
    assert [path.name for path in folder.iterdir()] == ["1"]
    assert newest(folder) == 1


def test_a_full_disk_is_named_and_the_save_can_be_tried_again(tmp_path):
    large = {"weights": {"x": jax.random.normal(jax.random.key(0), (50_000,))}}
    save(folder := storage.path(tmp_path), 1)
    saver = checkpoints.Saver(folder, TrainConfig())
    with (
        no_room(100_000),
        pytest.raises(RunError, match=r"failed: File too large$"),
        contextlib.closing(saver),
    ):
        saver.save(2, large)
    assert [path.name for path in folder.iterdir()] == ["1"]
    save(folder, 2)
    assert newest(folder) == 2
