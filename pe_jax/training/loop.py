"""The one training loop."""

import contextlib
import dataclasses
import itertools
import logging
import math
import signal
import threading
from collections.abc import Generator, Iterator
from typing import Any

import jax
import optax
from etils import epath

from pe_jax import hosts, storage
from pe_jax.config.sections import Config, Stage, flatten
from pe_jax.errors import RunError, UserError, optional, require
from pe_jax.evaluation.measures import schedule
from pe_jax.kernels.checks import preflight
from pe_jax.kernels.dispatch import Choice
from pe_jax.models import sharding
from pe_jax.models.checked import with_checked_kernels
from pe_jax.runs import checkpoints, code, run
from pe_jax.tasks.base import Batch, Task
from pe_jax.training import batches, inputs, limits, stages, trackers, warm_start
from pe_jax.training.monitor import Monitor
from pe_jax.training.step import Program, State

log = logging.getLogger(__name__)


class Interrupted(RunError):
    """A signal stopped the run, after its state was saved."""

    def __init__(self, number: int, step: int) -> None:
        super().__init__(
            f"stopped by {signal.Signals(number).name} and saved at step {step}; run again to resume"
        )
        self.exit_status = 128 + number


class Diverged(RunError):
    """A number of the step was not finite. That step was not saved."""

    def __init__(self, name: str, value: float, step: int) -> None:
        super().__init__(f"the {name} is {value} at step {step}: stopping, with earlier checkpoints kept")
        self.step = step


class Trainer:
    """A run that is ready to go. Making one prepares the data and raises on bad input, but stores no run.

    Args:
        config: The run's settings.
        optimizer: Replaces the optimiser, the schedule and the clipping that the config names.
        on_metrics: Is called on the leader with each row of `metrics.jsonl`, as it is logged.
    """

    def __init__(
        self,
        config: Config,
        optimizer: optax.GradientTransformation | None = None,
        on_metrics: trackers.OnMetrics | None = None,
    ) -> None:
        require(on_metrics is None or callable(on_metrics), "on_metrics= takes a function of one row")
        self._on_metrics = on_metrics
        _agree(config)
        mesh, folder = stages.make_mesh(config), storage.path(config.run_dir)
        task = run.with_stored_tokenizer(config, folder).make_task()
        if run.is_run(folder):
            task.stored_data = run.Run(folder).manifest["data"]
        self._programs = stages.programs(config, task, mesh, optimizer)
        for program in self._programs:
            limits.check(program)
        lowered = None
        if task.stored_data is None:
            config.model.enforce_contract(task.length)
            lowered = self._lower()  # the slowest check, but quicker than preparing a new run's data
        with hosts.together():  # the leader prepares the data, and the others then find it ready
            if hosts.is_leader():
                task.size("train")
        task.size("train")
        for name, corpus in task.corpora().items():
            _check_size(name, corpus, config)
        hosts.agree(
            {"the digest of the data": task.dataset.hash[:12]} | code.digests_of(code.modules_of(config))
        )
        require(
            "tags" in task.token_inputs or "tags" not in config.model.token_inputs,
            f"model.encoding={config.model.encoding} reads tags, and this task's data has none: "
            "use task=language, masked, classify or glue, with data.parser or CoNLL-U",
        )
        self.config = run.resolve(config, task.dataset)
        run.check_available(self.config, task.dataset)
        self._first_state = warm_start.plan(self.program)
        self._evaluations = schedule.for_task(config.eval, task, self.program.abstract_model)
        if config.train.tensorboard:
            optional("tensorboardX", "tensorboard")
        if config.train.wandb:
            optional("wandb", "wandb")
        self._lowered, self._choices = lowered or self._lower()

    @property
    def program(self) -> Program:
        """That of the last and longest stage."""
        return self._programs[-1]

    def train(self) -> None:
        """Trains to the last step, from the newest checkpoint if there is one."""
        with run.claim(self.config, self.program.task.dataset) as folder, jax.set_mesh(self.program.mesh):
            loaded = checkpoints.load_newest(folder / run.CHECKPOINTS, self.program.state._asdict())
            start = loaded[0] if loaded else 0
            if start == self.config.train.steps:
                log.info("%s is finished, at step %d; these are its stored results.", folder, start)
                if (
                    dataclasses.replace(run.Run(folder).written.eval, every=self.config.eval.every)
                    != self.config.eval
                ):
                    log.warning(
                        "They were measured with other `eval` keys. For these, run eval.py on %s.", folder
                    )
                return
            self._check_kernels()
            fixed = {"teacher": teacher.load()} if (teacher := self.program.teacher) else {}
            self._announce(folder, start)
            try:
                self._run(folder, start, State(**loaded[1]) if loaded else self._first_state(), fixed)
            except Diverged as error:
                with hosts.together():
                    if hosts.is_leader():
                        run.mark_diverged(folder, error.step)
                raise

    def _lower(self) -> tuple[list[jax.stages.Lowered], list[Choice]]:
        """The step of each stage, and all the attention that they use."""
        found = [program.lower() for program in self._programs]
        return [lowered for lowered, _ in found], [choice for _, own in found for choice in own]

    def _check_kernels(self) -> None:
        for fallback in preflight.fallbacks(self._choices):
            if preflight.passes(self._choices):
                return
            log.error("Training with %r instead.", fallback)
            config, task, mesh = self.config, self.program.task, self.program.mesh
            safe = dataclasses.replace(config, model=dataclasses.replace(config.model, attention=fallback))
            self._programs = stages.programs(safe, task, mesh, self.program.optimizer)
            self._lowered, self._choices = self._lower()

    def _announce(self, folder: epath.Path, start: int) -> None:
        mesh = self.program.mesh
        facts = {
            "parameters": self.program.parameters,
            "loss": self.program.task.trained_on or self.program.abstract_model.trained_on,
            "devices": f"{mesh.size} x {mesh.devices.flat[0].device_kind}",
            "mesh": sharding.describe(mesh.shape),
            "attention": "; ".join(preflight.describe(self._choices)),
            **({"teacher_step": self.program.teacher.step} if self.program.teacher else {}),
        }
        with hosts.together():
            if hosts.is_leader():
                run.describe(folder, self.config, self.program.task.dataset, facts, start)
        log.info("Resuming %s from step %d" if start else "Training %s from step %d", folder, start)
        log.info("  {parameters:,} parameters on {devices} ({mesh}); attention: {attention}".format(**facts))
        if (task := self.program.task).dataset.parts:
            whole = batches.epochs(task, self.config.train.steps * self.program.config.train.batch_size)
            log.info(
                "  epochs in all: %s",
                ", ".join(f"{x:.3g} of {key.partition('/')[2]}" for key, x in whole.items()),
            )

    def _run(self, folder: epath.Path, start: int, state: State, fixed: dict[str, Any]) -> None:
        config, agree, last = self.config, hosts.maximum(self.program.mesh), self.config.train.steps
        # A later length that cannot compile stops the run now.
        ahead = zip(config.train.stages, self._programs, self._lowered, strict=True)
        compiled = {stage: (program, x.compile()) for stage, program, x in ahead if stage.steps.stop > start}
        with (
            _signals() as received,
            contextlib.closing(checkpoints.Saver(folder / run.CHECKPOINTS, config.train)) as saver,
            contextlib.closing(self._batches(start)) as stream,
            Monitor(self.program, folder, start) as monitor,
            self._listeners(folder, start) as listeners,
        ):
            hosts.exchange(topic="about to train")  # compiling and loading take some hosts longer
            with monitor.paused(start):
                initial = self._evaluate(folder, state, 0) if start == 0 and config.init_from else {}
            previous = None
            for step, (stage, batch) in enumerate(monitor.timing(stream), start + 1):
                program, train_step = compiled[stage]
                monitor.before(step)
                state, metrics = train_step(state, batch | fixed, program.seed_and_step(step - 1))
                # Only the step before is waited for, so that the devices always have work queued.
                current, stop = (step, metrics, agree(max(received, default=0))), 0
                if previous is not None:
                    _finite(*previous[:2])
                    stop = int(previous[2])
                previous = current
                saver.poll()

                evaluates = step == last or step % (config.eval.every or last) == 0
                saves = stop or step == last or step % config.train.checkpoint_every == 0
                is_edge = step in (stage.steps.start + 1, stage.steps.stop)
                logs = evaluates or is_edge or step % config.train.log_every == 0
                if not (logs or saves):
                    continue
                row = {"step": step, **_finite(step, metrics), **monitor.throughput(step, program)}
                with monitor.paused(step):
                    if logs:
                        row |= self._progress(stage, step)
                        row |= self._evaluate(folder, state, step) if evaluates else {}
                        before = (
                            [{"step": 0, "loss": row["loss"], **initial}] if initial and step == 1 else []
                        )
                        for each, listen in itertools.product([*before, row], (monitor.record, *listeners)):
                            listen(dict(each))
                    if saves:
                        monitor.flush()
                        saver.save(step, state._asdict())
                if stop and step < last:
                    raise Interrupted(stop, step)
        if number := int(agree(max(received, default=0))):  # it came too late for this run, but ends a sweep
            raise Interrupted(number, last)

    def _batches(self, start: int) -> Generator[tuple[Stage, Batch], None, None]:
        for stage, program in zip(self.config.train.stages, self._programs, strict=True):
            if steps := range(max(start, stage.steps.start), stage.steps.stop):
                with batches.stream(
                    self.program.task, self.config.seed, program.batch, steps, stage
                ) as stream:
                    yield from ((stage, batch) for batch in stream)

    def _progress(self, stage: Stage, step: int) -> dict[str, float]:
        epochs = batches.epochs(self.program.task, step * self.program.config.train.batch_size)
        return epochs | ({"length": stage.length} if self.config.train.length_schedule else {})

    @contextlib.contextmanager
    def _listeners(self, folder: epath.Path, start: int) -> Iterator[list[trackers.OnMetrics]]:
        with contextlib.ExitStack() as stack:
            found = [self._on_metrics] if self._on_metrics is not None and hosts.is_leader() else []
            if self.config.train.wandb and hosts.is_leader():
                found.append(stack.enter_context(trackers.wandb(self.config, folder, start)))
            yield found

    def _evaluate(self, folder: epath.Path, state: State, step: int) -> dict[str, float]:
        scalars: dict[str, float] = {}
        # An evaluation has other shapes than a step, and so may get kernels that have not been checked.
        model = with_checked_kernels(self.program.structure.merge(state.weights))
        for name, evaluate in self._evaluations.items():
            rows, own = evaluate(folder.name, model, step)
            scalars |= own
            if hosts.is_leader() and step:
                storage.write_json(folder / run.RESULTS / f"{name}.json", rows)
        return scalars


def _agree(config: Config) -> None:
    """Raises unless every host has these settings, and the same files behind them."""
    if hosts.count() == 1:
        return
    facts = flatten(dataclasses.asdict(config))
    del facts["data.cache_dir"]  # which may be each host's own
    for file in config.code_files:
        facts |= inputs.of_files(file)
    hosts.agree(facts | (inputs.of_model(config.init_from) if config.init_from else {}))


def _check_size(name: str, corpus: Task, config: Config) -> None:
    """Raises unless the corpus has examples of every length."""
    try:
        for stage in config.train.stages:
            corpus.at_length(stage.length).size("train")
    except UserError as error:
        raise UserError(f"{name}: {error}" if name else str(error)) from None


def _finite(step: int, metrics: dict[str, jax.Array]) -> dict[str, float]:
    """The metrics as numbers. Every step passes through here before it, or a later one, can be saved."""
    numbers = {name: float(value) for name, value in jax.device_get(metrics).items()}
    for name in ("loss", *numbers):
        if not math.isfinite(numbers[name]):
            raise Diverged(name, numbers[name], step)
    return numbers


@contextlib.contextmanager
def _signals() -> Iterator[list[int]]:
    """Collects SIGTERM and Ctrl-C, for the loop to act on between steps. A second Ctrl-C acts at once."""
    received: list[int] = []

    def handle(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
