"""What every command does with its process: the terminal, and the compilation cache."""

import io
import logging
import random
import re
import threading
import types
import unicodedata
import warnings

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache
from rich import progress

from pe_jax import compilation, console, errors, waiting
from pe_jax.api import checks
from pe_jax.cli import common, main

NAME = "a\x1b]0;title\x07\r\x9b2J\u202e\udcff\u00e9"
SHOWN = "a\\x1b]0;title\\x07\\r\\x9b2J\\u202e\\udcff\u00e9"


def test_only_control_characters_are_escaped():
    codes = [*range(0x300), *random.Random(0).sample(range(0x300, 0x2000), 500), *range(0x4E00, 0x4E10)]
    for character in map(chr, codes):
        is_control = unicodedata.category(character) == "Cc"
        assert (errors.printable(character, keep="") != character) == is_control


def test_a_name_never_commands_the_terminal(capsys):
    assert main(["eval", "length", NAME.replace("\udcff", "")]) == 2
    with pytest.raises(SystemExit):
        main(["report", "x", f"--{NAME}"])
    logging.getLogger("pe_jax.any").info("Reading %s", NAME)
    common.print_table([{"run": f"{NAME}\n", "loss": 1.0}], {"run": "", "loss": ".1f"}, title=NAME)
    output, messages = capsys.readouterr()
    assert (output.count(SHOWN), output.count(f"{SHOWN}\\n"), messages.count(SHOWN)) == (2, 1, 2)
    assert SHOWN.replace("\\udcff", "") in messages
    assert SHOWN in warnings.formatwarning(NAME, UserWarning, "file", 1)


def test_nor_does_a_progress_bars_label():
    terminal = console.Console(file=(shown := io.StringIO()), force_terminal=True, width=200)
    with progress.Progress(progress.TextColumn("{task.description}", markup=False), console=terminal) as bar:
        bar.add_task(NAME)
    assert "a\\x1b]0;title" in shown.getvalue()
    assert "\x1b]" not in shown.getvalue()
    assert "\x1b[?25l" in shown.getvalue()  # the bar's own, which hides the cursor


def test_running_out_of_memory_is_a_message(monkeypatch, capsys):
    monkeypatch.setattr("pe_jax.cli.prepare.main", lambda _: np.empty(2**60, np.uint8))
    assert main(["prepare"]) == 1
    assert capsys.readouterr().err.startswith("pe-jax: out of memory: Unable to allocate")


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    """The cache's folder, in a process that has none set."""
    monkeypatch.setenv("PE_JAX_CACHE", str(tmp_path / "cache"))
    own = {"jax_compilation_cache_dir": None, "jax_persistent_cache_min_compile_time_secs": 0}
    before = {name: jax.config.values[name] for name in own}

    def use(options):
        compilation_cache.reset_cache()
        for name, value in options.items():
            jax.config.update(name, value)

    use(own)
    yield tmp_path / "cache/compiled"
    use(before)


def test_a_command_keeps_what_it_compiles_and_passes_over_a_half_written_entry(compiled, monkeypatch):
    def command(_):
        return int(jax.jit(lambda x: 3 * x)(np.int32(2)))

    monkeypatch.setattr("pe_jax.cli.prepare.main", command)
    assert main(["prepare"]) == 6
    (entry,) = compiled.glob("*-cache")
    entry.write_bytes(entry.read_bytes()[:50])
    assert main(["prepare"]) == 6  # any warning would be an error
    assert compiled.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("own", ["", "mine"])
def test_the_users_own_cache_setting_stands(compiled, own):
    jax.config.update("jax_compilation_cache_dir", own)
    with compilation.cached():
        assert (jax.config.jax_compilation_cache_dir, compiled.exists()) == (own, False)


def test_a_cache_that_cannot_be_made_is_done_without(compiled):
    compiled.parent.write_text("a file")
    with compilation.cached():
        assert jax.config.jax_compilation_cache_dir is None


def test_a_python_call_keeps_what_it_compiles_and_then_leaves_jax_as_it_was(compiled, monkeypatch):
    def violations(encoding):
        jax.jit(lambda x: 5 * x)(np.int32(2))
        return []

    monkeypatch.setattr(checks.contract, "violations", violations)
    monkeypatch.setattr(checks, "_FUSED", [])
    checks.check(["nope"])
    jax.jit(lambda x: 7 * x)(np.int32(2))
    assert (len(list(compiled.glob("*-cache"))), jax.config.jax_compilation_cache_dir) == (1, None)


def test_a_silent_command_says_what_it_waits_for(monkeypatch, capsys):
    heard = threading.Event()

    def command(_):
        with waiting.on("counting sheep"):
            monkeypatch.setattr(
                waiting.log, "filters", [lambda line: "sheep" in line.getMessage() and not heard.set()]
            )
            heard.wait(60)

    monkeypatch.setenv("PE_JAX_PROGRESS_SECONDS", "0.01")
    monkeypatch.setattr("pe_jax.cli.prepare.main", command)
    assert main(["prepare"]) == 0
    assert re.search(r"^  counting sheep: 0:00:\d\d so far$", capsys.readouterr().err, re.MULTILINE)
    monkeypatch.setenv("PE_JAX_PROGRESS_SECONDS", "soon")
    assert main(["prepare"]) == 2


def test_the_time_left_leaves_out_compiling_and_follows_the_recent_speed(monkeypatch):
    clock = types.SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(waiting, "time", clock)
    wait = waiting.Wait("work")

    def after(seconds, share=None):
        clock.now += seconds
        if share is not None:
            wait.advance(share)
        return str(wait)

    assert after(29) == "work: 0:00:29 so far"
    assert after(1, 0.1) == "work: 0:04:30 left"
    assert after(10, 0.2) == "work: 0:01:20 left"
    assert after(70) == "work: 0:00:10 left"
    assert after(20) == "work: 0:02:10 so far"
    after(10, 0.3)
    assert after(100, 0.4) == "work: 0:10:00 left"


def test_a_bad_run_dir_is_refused_before_the_data_is_read(tmp_path, capsys):
    (tmp_path / "notes.txt").write_text("mine")
    assert main(["train", f"run_dir={tmp_path}", f"data.path={tmp_path / 'absent'}"]) == 2
    assert "is not empty, and is not a run" in capsys.readouterr().err
