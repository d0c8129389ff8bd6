"""Hosts as threads, which talk through a real coordinator on loopback."""

import itertools
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from jax._src.lib import _jax

from pe_jax import hosts
from pe_jax.cli import job
from pe_jax.config import loading
from pe_jax.errors import RunError, UserError
from pe_jax.training import inputs, trainer
from tests import processes


class Host(threading.local):
    num_processes = 3

    def __next__(self):
        return next(self.rounds)


@pytest.fixture
def on_hosts(monkeypatch):
    """Calls a function of the host's number on three hosts, and gives what each returns or raises."""
    address, host = processes.free_address(), Host()
    monkeypatch.setattr(hosts, "_job", host)
    monkeypatch.setattr(hosts, "_rounds", host)

    def run(work, index):
        host.client = _jax.get_distributed_runtime_client(address, index)
        host.process_id, host.rounds = index, itertools.count()
        host.client.connect()
        try:
            return work(index)
        except Exception as error:
            return f"{type(error).__name__}: {error}"
        finally:
            host.client.shutdown()

    def on_hosts(work):
        service = _jax.get_distributed_runtime_service(address, 3)
        with ThreadPoolExecutor(3) as pool:
            results = list(pool.map(run, [work] * 3, range(3)))
        service.shutdown()
        return results

    return on_hosts


def test_values_come_in_order_and_rounds_do_not_mix(on_hosts):
    def work(index):
        hosts.agree({"a": 1, "b": 2} if index else {"b": 2, "a": 1})
        return hosts.exchange({"n": index}), hosts.gather(5 - index).tolist()

    assert on_hosts(work) == [([{"n": 0}, {"n": 1}, {"n": 2}], [5, 4, 3])] * 3


@pytest.mark.parametrize("kind", [UserError, RunError])
def test_one_hosts_failure_is_that_of_all(on_hosts, kind):
    def work(index):
        with hosts.together():
            if index == 1:
                raise kind("no such file")

    theirs = f"{kind.__name__}: host 1: no such file"
    assert on_hosts(work) == [theirs, f"{kind.__name__}: no such file", theirs]


def test_no_host_waits_for_one_that_has_ended_and_the_first_cause_is_kept(on_hosts):
    def work(index):
        if index < 2:
            with pytest.raises(RunError, match="host 2: full disk"):
                hosts.exchange()
        return hosts.end(index, "full disk" if index == 2 else "lost contact")

    assert on_hosts(work) == [(2, 2, "full disk")] * 3


def test_a_host_with_a_longer_sweep_is_refused(on_hosts):
    (message,) = set(on_hosts(lambda index: hosts.agree({}) if index == 1 else hosts.exchange()))
    assert "not given the same work: host 0 is waiting, and host 1 is comparing settings" in message


def test_trainers_agree_on_every_setting_but_their_cache(on_hosts, tiny):
    own = [[], ["data.cache_dir=a"], ["train.checkpoint_every=3", "data.cache_dir=b"]]
    configs = [loading.load([*tiny, *settings]).runs[0] for settings in own]
    expected = "UserError: the hosts differ: train.checkpoint_every is 4 on host 0 and 3 on host 2"
    assert on_hosts(lambda index: trainer.Trainer(configs[index])) == [expected] * 3


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"host_index": 1, "coordinator": "other"}, None),
        ({"top_k": 5}, "--top-k is None on host 0 and 5 on host 1"),
        ({"command": "eval"}, "the command is generate on host 0 and eval on host 1"),
    ],
)
def test_commands_agree_on_their_options(on_hosts, change, named):
    def work(index):
        given = {"command": "generate", "top_k": None, "host_index": 0} | (change if index == 1 else {})
        job._agree(given.pop("command"), given, [])

    assert on_hosts(work) == [named and f"UserError: the hosts differ: {named}"] * 3


def test_what_a_host_reads_for_itself_is_compared(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(processes.ROOT / "tests/stored/format-1/run", "sweep/run")
    read = ["texts/a/b.txt", "prompt", "pair.en", "public/config.json", "public/model.safetensors"]
    for name in read:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("{}")
    read += [f"sweep/run/{x}" for x in ("run.json", "tokenizer.model", "checkpoints/4/_CHECKPOINT_METADATA")]
    given = {"runs": ["sweep"], "against": "public", "data": "text*", "sets": "pair", "prompt_file": "prompt"}

    def facts():
        found = {}
        monkeypatch.setattr(hosts, "agree", found.update)
        job._agree("eval", given, ["text*", "pair", "prompt", None])
        return found

    assert facts().items() >= inputs.of_software().items()
    for name in [*read, "sweep/run/metrics.jsonl"]:
        before = facts()
        with (tmp_path / name).open("a") as file:
            file.write(" ")
        changed = [key for key, value in facts().items() if before[key] != value]
        assert changed == [f"the digest of {name}"] * (name in read)
