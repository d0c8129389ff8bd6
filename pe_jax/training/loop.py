"""The one training loop."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from etils import epath

from pe_jax import hosts, storage, waiting
from pe_jax.config.sections import Config, Stage
from pe_jax.errors import RunError
from pe_jax.models.checked import with_checked_kernels
from pe_jax.models.weights import Weights
from pe_jax.runs import checkpoints, heartbeat, run
from pe_jax.runs.metrics import unscored
from pe_jax.tasks.base import Batch
from pe_jax.training import batches, signals, trackers
from pe_jax.training.evaluating import ListedEvaluations, logged_at
from pe_jax.training.monitor import Monitor
from pe_jax.training.step import Program, State


class Diverged(RunError):
    """A number of the step was not finite. That step was not saved."""

    def __init__(self, name: str, value: float, step: int) -> None:
        super().__init__(f"the {name} is {value} at step {step}: stopping, with earlier checkpoints kept")
        self.step = step


class _Queued(NamedTuple):
    """A step that the devices may not have finished."""

    step: int
    metrics: dict[str, jax.Array]
    signal: jax.Array | int  # the greatest that any host had received, or 0


@dataclasses.dataclass(frozen=True)
class Loop:
    """Steps, logs, evaluates and saves. There is a program, and its lowered step, for each of `train.stages`."""

    config: Config
    folder: epath.Path
    programs: list[Program]
    lowered: list[jax.stages.Lowered]
    evaluations: Mapping[str, Callable]  # the task's own
    listed: ListedEvaluations
    on_metrics: trackers.OnMetrics | None
    constants: dict[str, Weights]  # see `Program.load_constants`

    def run(self, state: State, start: int) -> None:
        """Trains from `state`, which has had `start` steps, to the last step."""
        train, last = self.config.train, self.config.train.steps
        programs = dict(zip(train.stages, self.programs, strict=True))
        over_hosts = hosts.maximum(self.programs[-1].mesh)

        with contextlib.ExitStack() as stack:
            listeners: list[trackers.OnMetrics] = []
            if hosts.is_leader():
                listeners.append(stack.enter_context(heartbeat.beating(self.folder, start, last)))
            # Every length is compiled now, so that one which cannot be stops the run at once.
            ahead = zip(train.stages, self.lowered, strict=True)
            with waiting.on("compiling the step"):
                train_steps = {stage: step.compile() for stage, step in ahead if stage.steps.stop > start}
            received = stack.enter_context(signals.collected())
            saver = stack.enter_context(
                contextlib.closing(checkpoints.Saver(self.folder / run.CHECKPOINTS, train))
            )
            stream = stack.enter_context(contextlib.closing(self._batches(start)))
            monitor = stack.enter_context(Monitor(self.programs[-1], self.folder, start))
            listeners += [monitor.record, *self._trackers(stack, start)]
            hosts.exchange(topic="about to train")  # compiling and loading take some hosts longer
            initial_scores = {}
            with monitor.paused(start):
                if start == 0 and self.config.init_from:
                    initial_scores = self._evaluate(state, 0)
                    initial_scores |= self._evaluate_listed(self.listed.due(0), state, 0, received)
                elif start and (due := self.listed.due(start)):  # they may have been cut short
                    row = logged_at(self.folder, start)
                    if row and (missing := unscored(due, row)):
                        _log(listeners, row | self._evaluate_listed(missing, state, start, received))

            previous = None
            for step, (stage, batch) in enumerate(monitor.timing(stream), start + 1):
                program = programs[stage]
                monitor.before(step, state)
                inputs = batch | self.constants
                with jax.profiler.StepTraceAnnotation("train", step_num=step):
                    state, metrics = train_steps[stage](state, inputs, program.seed_and_step(step - 1))
                monitor.after(step, state)
                queued = _Queued(step, metrics, over_hosts(max(received, default=0)))

                # Only the step before is waited for, so that the devices always have work queued.
                signal = 0
                if previous is not None:
                    _finite(previous.step, previous.metrics)
                    signal = int(previous.signal)
                previous = queued
                saver.poll()

                evaluates = step == last or step % (self.config.eval.every or last) == 0
                due = self.listed.due(step)
                saves = signal or due or step == last or step % train.checkpoint_every == 0
                is_first_or_last = step in (stage.steps.start + 1, stage.steps.stop)
                logs = evaluates or due or is_first_or_last or step % train.log_every == 0
                if not (logs or saves):
                    continue

                row = {"step": step} | _finite(step, metrics) | monitor.throughput(step, program)
                with monitor.paused(step):
                    if step == 1 and initial_scores:
                        _log(listeners, {"step": 0, "loss": row["loss"]} | initial_scores)
                    row |= self._progress(stage, step)
                    if evaluates:
                        row |= self._evaluate(state, step)
                    if due:
                        monitor.draft(row)
                    elif logs:
                        _log(listeners, row)
                    if saves:
                        monitor.flush()
                        saver.save(step, state._asdict())
                    if due:  # after the save, so that one which fails, or is stopped, costs no training
                        _log(listeners, row | self._evaluate_listed(due, state, step, received))
                if signal and step < last:
                    raise signals.Interrupted(signal, step)

        if signal := int(
            over_hosts(max(received, default=0))
        ):  # it came too late for this run, but ends a sweep
            raise signals.Interrupted(signal, last)

    def _batches(self, start: int) -> Generator[tuple[Stage, Batch], None, None]:
        for stage, program in zip(self.config.train.stages, self.programs, strict=True):
            if steps := range(max(start, stage.steps.start), stage.steps.stop):
                with batches.stream(
                    self.programs[-1].task, self.config.seed, program.batch, steps, stage
                ) as stream:
                    yield from ((stage, batch) for batch in stream)

    def _progress(self, stage: Stage, step: int) -> dict[str, float]:
        longest = self.programs[-1]
        epochs = batches.epochs(longest.task, step * longest.config.train.batch_size)
        return epochs | {"length": stage.length} if self.config.train.length_schedule else epochs

    def _trackers(self, stack: contextlib.ExitStack, start: int) -> list[trackers.OnMetrics]:
        if not hosts.is_leader():
            return []
        listeners = [] if self.on_metrics is None else [self.on_metrics]
        if self.config.train.wandb:
            listeners.append(stack.enter_context(trackers.wandb(self.config, self.folder, start)))
        return listeners

    def _model(self, state: State) -> Any:
        # An evaluation has other shapes than a step, and so may get kernels that have not been checked.
        return with_checked_kernels(self.programs[-1].model(state.weights, self.constants))

    def _evaluate_listed(
        self, labels: Sequence[str], state: State, step: int, received: Sequence[int]
    ) -> dict[str, float]:
        """These may take long, so a signal that any host has `received` stops them."""

        def stop_if_asked(share: float) -> None:
            if signal := int(hosts.gather(max(received, default=0)).max()):
                raise signals.Interrupted(signal, step)

        return self.listed.run(labels, self._model(state), step, stop_if_asked)

    def _evaluate(self, state: State, step: int) -> dict[str, float]:
        model = self._model(state)
        scores: dict[str, float] = {}
        for name, evaluate in self.evaluations.items():
            rows, scalars = evaluate(self.folder.name, model, step)
            scores |= scalars
            if hosts.is_leader() and step:
                storage.write_json(self.folder / run.RESULTS / f"{name}.json", rows)
        return scores


def _log(listeners: list[trackers.OnMetrics], row: dict[str, float]) -> None:
    for listen in listeners:
        listen(dict(row))  # a copy, which a listener may change


def _finite(step: int, metrics: dict[str, jax.Array]) -> dict[str, float]:
    """The metrics as numbers. Every step passes through here before it, or a later one, can be saved."""
    numbers = {name: float(value) for name, value in jax.device_get(metrics).items()}
    for name in ("loss", *numbers):
        if not math.isfinite(numbers[name]):
            raise Diverged(name, numbers[name], step)
    return numbers
