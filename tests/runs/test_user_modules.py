"""A run knows the modules that its encoding imports, as well as the encoding's own file."""

import dataclasses
import importlib
import json
import os
import shutil
import sys
import time

import numpy as np
import pytest

import pe_jax as pe
from pe_jax import objects, storage, user_modules
from pe_jax.models.base import Model
from pe_jax.runs import run
from pe_jax.runs.measuring import Selection
from tests.runs.test_run import ready, restart

FILES = {
    "mine.py": """import dataclasses, numpy, pe_jax
from kit.rates import RATE
@dataclasses.dataclass(frozen=True)
class Mine(pe_jax.Encoding):
    def lag_bias(self, params, lag, context):
        import late
        return -RATE * late.POWER * abs(lag)
""",
    "kit/__init__.py": "",
    "kit/rates.py": "from . import base\nRATE = 2 * base.BASE",
    "kit/base.py": "BASE = 0.5",
    "kit/unused.py": "",
    "late.py": "POWER = 1.0",
}
IMPORTED = ["kit/__init__.py", "kit/base.py", "kit/rates.py", "late.py"]
TOKENS = np.arange(9)[None]


def start_again():
    restart()
    for name in [name for name in sys.modules if name.partition(".")[0] in ("kit", "late")]:
        del sys.modules[name]
    importlib.invalidate_caches()


def write(folder):
    for name, text in FILES.items():
        storage.write(storage.path(folder / name), text)


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    settings = [*tiny, f"model.encoding={home}/mine.py:Mine", "model.attention=reference", "train.steps=2"]
    write(home)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(home)
        patch.setattr(sys, "dont_write_bytecode", True)
        made = pe.train(None, dict(each.split("=") for each in [*settings, f"run_dir={home}/run"]))
        return home, settings, made.logits(TOKENS)


@pytest.fixture
def again(trained, tmp_path, monkeypatch):
    home, settings, _ = trained
    write(home)
    monkeypatch.syspath_prepend(home)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    start_again()
    yield home, shutil.copytree(home / "run", tmp_path / "run"), [*settings, f"run_dir={tmp_path}/run"]
    start_again()


def test_a_run_copies_the_users_modules_that_it_imports_and_no_others(again):
    copies = again[1] / "code/modules"
    assert {str(x.relative_to(copies)): x.read_text() for x in copies.rglob("*.py")} == {
        name: FILES[name] for name in IMPORTED
    }


@pytest.mark.parametrize("name", ["kit/base.py", "late.py"])
@pytest.mark.parametrize("is_deleted", [False, True])
def test_an_edited_or_missing_module_is_refused_until_the_copy_is_used(
    trained, again, monkeypatch, name, is_deleted
):
    home, folder, settings = again
    if is_deleted:
        (home / name).unlink()
    else:
        (home / name).write_text(FILES[name] + "5")
        with pytest.raises(pe.UserError, match=f"holds a different run: {home / name} has been edited"):
            ready(settings, 2)
    with pytest.raises(pe.UserError, match=f"restore the modules in {folder}/code/modules"):
        pe.evaluate("length", folder, trust_code=True)
    start_again()
    monkeypatch.syspath_prepend(folder / "code/modules")
    np.testing.assert_array_equal(pe.runs.load(folder, trust_code=True).logits(TOKENS), trained[2])


def test_runs_of_different_modules_are_not_one_encoding(again):
    home, folder, settings = again
    (home / "kit/base.py").write_text("BASE = 0.25")
    other = ready([*settings, f"run_dir={folder}-2"], 0)
    assert other.encoding != run.Run(storage.path(folder)).encoding


def test_an_edit_after_the_import_is_not_stored_as_the_code_that_ran(again):
    home, folder, settings = again
    ready(settings, 2)
    (home / "kit/base.py").write_text("BASE = 0.25")
    with pytest.raises(pe.UserError, match=r"base\.py has been edited since it was imported"):
        ready([*settings, f"run_dir={folder}-2"], 0)


def test_an_edit_after_a_notebooks_own_import_is_seen(again, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    compiled = importlib.import_module("late").__cached__
    os.utime(compiled, (time.time() - 5,) * 2)  # the import was a while ago
    (again[0] / "late.py").write_text("POWER = 22.0")
    assert not user_modules.find(["late"])["late.py"].is_current()
    os.remove(compiled)  # noqa: PTH107


def test_a_run_with_no_record_of_its_modules_opens_and_resumes(trained, again):
    _, folder, settings = again
    manifest = json.loads((folder / "run.json").read_text())
    del manifest["modules"]
    (folder / "run.json").write_text(json.dumps(manifest))
    np.testing.assert_array_equal(pe.runs.load(folder, trust_code=True).logits(TOKENS), trained[2])
    assert list(ready([*settings, "train.steps=4"], 2).manifest["modules"]) == IMPORTED


def test_what_an_object_imports_inside_a_function_is_found(again):
    def power():
        import late

        return late.POWER

    @dataclasses.dataclass(frozen=True)
    class Mine(pe.Encoding):
        def lag_bias(self, params, lag, context):
            return -power() * abs(lag)

    assert list(user_modules.find(objects.imports(Mine()))) == ["late.py"]


def test_an_edit_to_a_module_that_the_encoding_does_not_use_changes_nothing(trained, again):
    home, folder, settings = again
    (home / "kit/base.py").write_text(FILES["kit/base.py"] + "  # a comment\nOTHER = 2")
    np.testing.assert_array_equal(pe.runs.load(folder, trust_code=True).logits(TOKENS), trained[2])
    ready([*settings, "train.steps=4"], 2)
    assert (folder / "code/modules/kit/base.py").read_text() == FILES["kit/base.py"]


def test_a_sweep_is_measured_without_its_runs_of_other_modules(again, caplog):
    home, folder, settings = again
    (home / "kit/base.py").write_text("BASE = 0.25")
    new = ready([*settings, f"run_dir={folder}-2"], 0)
    (source,) = Selection([str(folder.parent)], trust_code=True).models(Model)
    assert source.folder == new.folder
    assert "A run is left out" in caplog.text
