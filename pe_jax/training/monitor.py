"""What a person sees of a run while it goes: a progress bar, the metrics, and perhaps a profile."""

import contextlib
import logging
import os
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

import jax
from etils import epath
from rich import progress

from pe_jax import hosts, waiting
from pe_jax.config.sections import TrainConfig
from pe_jax.console import stderr
from pe_jax.kernels import chips
from pe_jax.run_layout import METRICS
from pe_jax.runs import metrics
from pe_jax.training.step import Program, State

log = logging.getLogger(__name__)

T = TypeVar("T")

_PROFILED = range(3, 6)  # by default, counted from where this process starts
_MOST_SCORES = 30  # in a line of the log


class Monitor(contextlib.ExitStack):
    """On every host but the leader it does nothing."""

    def __init__(self, program: Program, folder: epath.Path, start: int) -> None:
        super().__init__()
        self._start, self._waited = start, 0.0
        self._config, self._timed_from = program.config.train, (start, time.perf_counter())
        self._log, self._profiler = None, self.enter_context(contextlib.ExitStack())
        self._traces: dict[range, epath.Path] = {}
        self._wait = self.enter_context(waiting.on(f"step {start}/{self._config.steps}"))
        if not hosts.is_leader():
            return
        self._traces = _traces(self._config, folder / "profile", start)
        self._log = metrics.Log(folder / METRICS, start, tensorboard=self._config.tensorboard)
        self.callback(self._log.close)
        columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
        self._bar = progress.Progress(
            progress.SpinnerColumn(),
            *columns,
            "{task.description}",
            console=stderr,
            disable=not stderr.is_terminal,
        )
        self._task = self.enter_context(self._bar).add_task("", total=self._config.steps, completed=start)

    def before(self, step: int, state: State) -> None:
        """Starts any trace that begins at this step, once the devices have finished the steps before it."""
        self._wait.label = f"step {step}/{self._config.steps}"
        self._wait.advance((step - 1 - self._start) / (self._config.steps - self._start))
        for steps, folder in self._traces.items():
            if step == steps.start:
                jax.block_until_ready(state)
                self._profiler.enter_context(jax.profiler.trace(os.fspath(folder)))

    def after(self, step: int, state: State) -> None:
        """Ends any trace that ends at this step, once the devices have finished it."""
        if any(step == steps[-1] for steps in self._traces):
            jax.block_until_ready(state)
            self._profiler.close()

    def timing(self, batches: Iterable[T]) -> Iterator[T]:
        """The same batches. The time that each takes to come counts as waiting."""
        asked = time.perf_counter()
        for batch in batches:
            self._waited += time.perf_counter() - asked
            yield batch
            asked = time.perf_counter()

    def throughput(self, step: int, program: Program) -> dict[str, float]:
        """The speed since the last pause. `mfu` is the share of the chips' peak, where that is known."""
        first, began = self._timed_from
        seconds = time.perf_counter() - began
        rate = (step - first) / seconds
        speeds = {"tokens_per_second": rate * program.tokens_per_step}
        speeds["flops_per_second"] = rate * program.flops_per_step
        if chip := chips.specification(program.mesh.devices.flat[0].device_kind):
            speeds["mfu"] = speeds["flops_per_second"] / (chip.flops * program.mesh.size)
        return speeds | {"data_wait": self._waited / seconds}

    @contextlib.contextmanager
    def paused(self, step: int) -> Iterator[None]:
        """What happens inside does not count against the speed."""
        yield
        self._timed_from, self._waited = (step, time.perf_counter()), 0.0

    def record(self, row: metrics.Row) -> None:
        if self._log is None:
            return
        self._log.append(row)
        status = _status(row) if row["step"] else "before training"
        self._bar.update(self._task, completed=row["step"], description=status)
        named = {name: x for name, x in row.items() if "/" in name and not name.startswith("epochs/")}
        scores = "".join(f"  {name} {value:.3f}" for name, value in list(named.items())[:_MOST_SCORES])
        if len(named) > _MOST_SCORES:
            scores += f"  and {len(named) - _MOST_SCORES} more in {METRICS}"
        if scores or (self._bar.disable and row["step"] % (10 * self._config.log_every) == 0):
            left = self._wait.seconds_left() if row["step"] < self._config.steps else None
            ending = "" if left is None else f"  {waiting.clock(left)} left"
            log.info("step %d/%d  %s%s%s", row["step"], self._config.steps, status, scores, ending)

    def draft(self, row: metrics.Row) -> None:
        if self._log is not None:
            self._log.draft(row)

    def flush(self) -> None:
        if self._log is not None:
            self._log.flush()


def _traces(config: TrainConfig, folder: epath.Path, start: int) -> dict[range, epath.Path]:
    """The steps to profile after step `start`, with the folder of each trace."""
    if config.profile is True:
        return {range(start + _PROFILED.start, start + _PROFILED.stop): folder}
    traces = {}
    for steps in config.profiled_steps:
        place = folder / f"steps-{steps.start}-{steps[-1]}"
        if remaining := range(max(steps.start, start + 1), steps.stop):
            traces[remaining] = place
        elif not place.exists():
            log.warning(
                "train.profile has steps %d-%d, which this run is already past.", steps.start, steps[-1]
            )
    return traces


def _status(row: metrics.Row) -> str:
    status = f"loss {row['loss']:.3f}  {row['tokens_per_second']:,.0f} tokens/s"
    status += f"  MFU {row['mfu']:.1%}" if "mfu" in row else ""
    return f"{status}  waiting for data {row['data_wait']:.0%}"
