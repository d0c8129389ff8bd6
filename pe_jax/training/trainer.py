"""All that comes before a run's first step: checking its settings, data and kernels, and finding where it stopped."""

import dataclasses
import logging

import jax
import optax
from etils import epath

from pe_jax import hosts, storage
from pe_jax.config.sections import Config, flatten
from pe_jax.data.prepared import workers
from pe_jax.errors import UserError, optional, require
from pe_jax.evaluation.measures import schedule
from pe_jax.kernels.checks import preflight
from pe_jax.kernels.dispatch import Choice
from pe_jax.models import sharding
from pe_jax.runs import checkpoints, code, metrics, run
from pe_jax.tasks.base import Task
from pe_jax.training import batches, evaluating, inputs, limits, stages, trackers, warm_start
from pe_jax.training.loop import Diverged, Loop
from pe_jax.training.step import Program, State

log = logging.getLogger(__name__)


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
        _check_hosts_agree(config)
        mesh, folder = stages.make_mesh(config), storage.path(config.run_dir)
        run.check_folder(folder)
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
        _prepare_data(config, task)
        self.config = run.resolve(config, task.dataset)
        run.check_available(self.config, task.dataset)
        self._first_state = warm_start.plan(self.program)
        self._evaluations = schedule.for_task(config.eval, task, self.program.abstract_model)
        with jax.set_mesh(mesh):
            evaluating.check(self.config, task.dataset)
        if config.train.tensorboard:
            optional("tensorboardX", "tensorboard")
        if config.train.wandb:
            optional("wandb", "wandb")
        self._lowered, self._choices = lowered or self._lower()

    @property
    def program(self) -> Program:
        """The program of the last and longest stage."""
        return self._programs[-1]

    def train(self) -> None:
        """Trains to the last step, from the newest checkpoint if there is one."""
        with run.claim(self.config, self.program.task.dataset) as folder, jax.set_mesh(self.program.mesh):
            checkpoint = checkpoints.load_newest(folder / run.CHECKPOINTS, self.program.state._asdict())
            start, saved = checkpoint or (0, None)
            if start == self.config.train.steps and not self._has_unscored(folder):
                self._announce_finished(folder)
                return
            self._check_kernels()
            state = self._first_state() if saved is None else State(**saved)
            constants = self.program.load_constants()
            self._announce(folder, start)
            listed = evaluating.ListedEvaluations(self.config, folder)
            loop = Loop(
                self.config,
                folder,
                self._programs,
                self._lowered,
                self._evaluations,
                listed,
                self._on_metrics,
                constants,
            )
            try:
                loop.run(state, start)
            except Diverged as error:
                with hosts.together():
                    if hosts.is_leader():
                        run.mark_diverged(folder, error.step)
                raise

    def _has_unscored(self, folder: epath.Path) -> bool:
        """Whether the last step lacks an evaluation that this config lists, or that the stored one does."""
        labels = [*(self.config.eval.also or ()), *(run.Run(folder).written.eval.also or ())]
        return bool(
            labels and metrics.unscored(labels, evaluating.logged_at(folder, self.config.train.steps))
        )

    def _lower(self) -> tuple[list[jax.stages.Lowered], list[Choice]]:
        """The step of each stage, and all the attention that they use."""
        steps = [program.lower() for program in self._programs]
        return [lowered for lowered, _ in steps], [choice for _, choices in steps for choice in choices]

    def _check_kernels(self) -> None:
        """Falls back from any kernel that does not match the reference on this chip."""
        for fallback in preflight.fallbacks(self._choices):
            if preflight.passes(self._choices):
                return
            log.error("Training with %r instead.", fallback)
            model = dataclasses.replace(self.config.model, attention=fallback)
            config = dataclasses.replace(self.config, model=model)
            self._programs = stages.programs(
                config, self.program.task, self.program.mesh, self.program.optimizer
            )
            self._lowered, self._choices = self._lower()

    def _announce(self, folder: epath.Path, start: int) -> None:
        program, mesh, task = self.program, self.program.mesh, self.program.task
        facts = {
            "parameters": program.parameters,
            "loss": task.trained_on or program.abstract_model.trained_on,
            "devices": f"{mesh.size} x {mesh.devices.flat[0].device_kind}",
            "mesh": sharding.describe(mesh.shape),
            "attention": "; ".join(preflight.describe(self._choices)),
            **program.frozen.facts,
        }
        if program.teacher:
            facts["teacher_step"] = program.teacher.source.step
        with hosts.together():
            if hosts.is_leader():
                run.describe(folder, self.config, task.dataset, facts, start)
        log.info("Resuming %s from step %d" if start else "Training %s from step %d", folder, start)
        log.info(
            "  {parameters:,} parameters on {devices} ({mesh}); attention: {attention}".format_map(facts)
        )
        if program.frozen.shapes:
            log.info("  LoRA trains %s weights", f"{sum(x.size for x in program.state.weights.values()):,}")
        if task.dataset.parts:
            epochs = batches.epochs(task, self.config.train.steps * program.config.train.batch_size)
            by_corpus = (f"{count:.3g} of {key.partition('/')[2]}" for key, count in epochs.items())
            log.info("  epochs in all: %s", ", ".join(by_corpus))

    def _announce_finished(self, folder: epath.Path) -> None:
        log.info("%s is finished, at step %d; these are its stored results.", folder, self.config.train.steps)
        stored = dataclasses.replace(run.Run(folder).written.eval, every=self.config.eval.every)
        if stored != self.config.eval:
            log.warning("They were measured with other `eval` keys. For these, run eval.py on %s.", folder)


def _check_hosts_agree(config: Config) -> None:
    """Raises unless every host has these settings, and the same files behind them."""
    if hosts.count() == 1:
        return
    facts = flatten(dataclasses.asdict(config))
    del facts["data.cache_dir"]  # which may be each host's own
    for file in config.code_files:
        facts |= inputs.of_files(file)
    if config.init_from:
        facts |= inputs.of_model(config.init_from)
    hosts.agree(facts)


def _prepare_data(config: Config, task: Task) -> None:
    """Raises unless every corpus has examples of every length, with all that the model reads."""
    with workers.shared_by(hosts):
        task.size("train")
    for name, corpus in task.corpora().items():
        try:
            for stage in config.train.stages:
                corpus.at_length(stage.length).size("train")
        except UserError as error:
            raise UserError(f"{name}: {error}" if name else str(error)) from None
    hosts.agree({"the digest of the data": task.dataset.hash[:12]} | code.digests_of(code.modules_of(config)))
    task.check_inputs(config.model)
