"""The training loop of one rank: resume, train, evaluate, save checkpoints, and export the final model."""

import gc
import logging
import math
import platform
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from xsp.api.discovery.machine import package_version
from xsp.checkpoint.shards import CheckpointReader
from xsp.comm.control import run_and_sync_errors
from xsp.comm.mesh import Mesh
from xsp.comm.watchdog import Watchdog
from xsp.errors import CommError, InputError, StopError, XspError, reporting
from xsp.formatting import counted
from xsp.hub.finite import NonFiniteError
from xsp.objectives.registry import objective_of
from xsp.run.async_save import AsyncSaver
from xsp.run.callbacks import Notify
from xsp.run.checkpointing import CheckpointManager
from xsp.run.diagnostics import LOADING, explain_oom
from xsp.run.disk_space import check_space, checkpoint_bytes
from xsp.run.evaluation import eval_sampler, evaluate
from xsp.run.export import export_bytes
from xsp.run.final import FinalExport
from xsp.run.job import Job, resolve
from xsp.run.lock import lock_run_dir
from xsp.run.metadata import RunMetadata
from xsp.run.metrics import Metrics, Report, describe_lora, layout
from xsp.run.metrics_file import scalars
from xsp.run.metrics_log import MetricsLog
from xsp.run.nonfinite import NonFiniteGuard
from xsp.run.reference import Reference
from xsp.run.run_dir import PROFILE, REFERENCES, RunDir
from xsp.run.step import StepRunner
from xsp.run.trackers.session import Trackers
from xsp.run.trainable import describe_parameters
from xsp.train.optim.lr_scheduler import LRScheduler
from xsp.train.trainer import Trainer

_RECORDED_PACKAGES = ("xsp", "numpy", "tokenizers")


def run(job: Job, abort: Callable[[str | None], None], notify: Notify | None = None) -> None:
    """Run a job on this rank.

    All ranks call this function, and only rank 0 prints. The watchdog calls `abort` to end the process from its own
    thread. If one rank has `notify` all must have it, but only rank 0 calls it.
    """
    mesh = job.join()
    if mesh.rank:
        logging.getLogger("xsp").setLevel(logging.ERROR)
    report = Report(silent=mesh.rank != 0)
    trackers = Trackers(job.config.output, report)
    # The trackers close last, so that no other rank has to wait for them.
    with trackers.closing():
        with Watchdog(mesh, job.config.train.timeout, abort).running():
            _Run(job, mesh, report, trackers, notify).complete()
        # This is skipped after an error, because closing waits for ranks that may be stuck in a collective.
        mesh.close()


class _Run:
    """The state of one rank's run."""

    def __init__(self, job: Job, mesh: Mesh, report: Report, trackers: Trackers, notify: Notify | None) -> None:
        self.job, self.mesh, self.is_rank_0 = job, mesh, mesh.rank == 0
        self.dtype = mesh.backend.choose_dtype(job.config.train.dtype)
        self.config = resolve(job.config, train={"dtype": self.dtype})
        self.sampler, self.model = job.sampler, job.base_model.model
        self.folder = RunDir(
            self.config, job.dataset.digest, job.model_digest, job.base_digest, job.source.chat_template_text
        )
        self.software = mesh.backend.name, _versions(mesh)
        self.metrics_log = MetricsLog(self.folder, report.warn)
        self.checkpoint_manager = CheckpointManager(
            self.folder.checkpoints,
            mesh,
            self.folder.record(*self.software),
            self.config.output.keep,
            self.metrics_log.flush,
        )
        self.report, self.trackers, self.notify = report, trackers, notify
        self.stopping = threading.Event()

    def complete(self) -> None:
        with (
            lock_run_dir(self.folder.path, self.mesh, self.config.train.timeout, self.report.warn),
            explain_oom(self.mesh, self.config),
        ):
            self._print_summary()
            run_and_sync_errors(self.mesh, self._recheck_folder if self.is_rank_0 else str)
            saved = self.checkpoint_manager.find(self.config.train.resume, self.report.warn)
            trainer = self._start(saved)
            with self._deferring_sigterm():
                if not self._train(trainer, saved.manifest.step if saved else 0):
                    return
                export = FinalExport(
                    trainer, self.job.base_model, self.folder, self.checkpoint_manager, self.report.warn
                )
                export.run(self.sampler.steps, self.stopping.is_set)
            self.metrics_log.flush(durable=False)
        if lost := len(self.metrics_log.pending):
            self.report.warn(f"The metrics of the last {counted(lost, 'step')} could not be written.")
        self.report.say(f"Finished. {self.folder.output_message}")
        if skipped := trainer.skipped_steps:
            self.report.warn(f"The run skipped {skipped:,} of its {counted(self.sampler.steps, 'step')}.")
        if self.config.profile.steps:
            self.report.say(f"The profiler traces are in {self.folder.path / PROFILE}")
        if self.config.lora.rank and (self.job.base_model.is_overridden or not self.job.base_model.pretrained):
            self.report.say(
                "Use xsp export --merge to get a usable model. This run changed the base model with model.overrides "
                "or model.init=random, so PEFT would load the adapter onto a different model."
            )

    def _recheck_folder(self) -> None:
        """Check the run folder again under the lock, since another job may have written to it in the meantime."""
        replace(self.folder, config=self.job.config).check()

    def _print_summary(self) -> None:
        sampler, say = self.sampler, self.report.say
        say(f"Backend  {self.mesh.backend.name}, {self.dtype}, {layout(self.job.dims)}")
        say(f"Model    {self.config.model.path}, {describe_parameters(self.model)}")
        if self.config.lora.rank:
            say(f"LoRA     {describe_lora(self.config.lora, self.model)}")
        say(f"Data     {self.job.dataset.summary}")
        if self.job.eval_data:
            say(f"Eval     {self.job.eval_data.summary}")
        batch, epoch = counted(sampler.global_batch, "pack"), counted(sampler.steps_per_epoch, "step")
        say(f"Steps    {sampler.steps:,} in total, {epoch} per epoch, global batch of {batch}")

    def _start(self, saved: CheckpointReader | None) -> Trainer:
        """Build the trainer, from the checkpoint `saved` if there is one, and prepare the run folder."""
        start, step = (saved.folder, saved.manifest.step) if saved else (None, 0)
        if step > self.sampler.steps:
            raise InputError(f"{start} is past the end of this job, which has {counted(self.sampler.steps, 'step')}.")
        if saved:
            saved.require(self.model.trained_shapes)
        self.mesh.recorder.enter_scope(LOADING)
        references, trainer = self._references(start)
        if saved or not trainer:
            del trainer  # Only one model fits on the device.
            gc.collect()
            trainer = self.job.trainer(self.mesh, self.dtype, self.model, saved)
        self._record_history(saved, step)

        def begin() -> None:
            if self.is_rank_0:
                self._check_space(start, step)
            if start:
                self.report.say(f"Resuming after step {step:,}, from {start}")
            if self.is_rank_0 and (previous := self.folder.begin(*self.software, start, step)):
                moved = "The results of later steps were" if start else "Starting from step 1. The earlier run was"
                self.report.say(f"{moved} moved to {previous}")
            if self.is_rank_0:
                for reference in references:
                    reference.write(self.folder.path / REFERENCES)
                self.trackers.start()

        # Move an earlier run only after every rank has inspected the folder and loaded its weights.
        self.mesh.barrier()
        run_and_sync_errors(self.mesh, begin)
        return trainer

    def _references(self, start: Path | None) -> tuple[list[Reference], Trainer | None]:
        """Add the reference's log-probabilities to the job's data. Also return the trainer, if that needed one."""
        job, trainer = self.job, None
        if not objective_of(self.config.objective).uses_reference:
            return [], None
        references = [Reference.of(job.dataset, self.sampler, job.model_digest)]
        if job.eval_data:
            references.append(Reference.of(job.eval_data, eval_sampler(job.eval_data, self.sampler), job.model_digest))
        for reference in references:
            if self.config.train.resume != "never":
                reference.read(
                    (start.parent.parent if start else self.folder.path) / REFERENCES, self.mesh, self.report.warn
                )
            if steps := reference.missing_steps():
                self.report.say(f"Computing the reference's log-probabilities for {counted(len(steps), 'step')}")
                trainer = trainer or job.trainer(self.mesh, self.dtype, self.model)
                reference.compute(trainer, steps)
        self.job = replace(job, dataset=references[0].attached, eval_data=job.eval_data and references[1].attached)
        return references, trainer

    def _record_history(self, saved: CheckpointReader | None, done: int) -> None:
        """Add this job to the checkpoint's history, for run.json and for the checkpoints to come."""
        history = RunMetadata.of(saved.manifest.run).history if saved else []
        if done < self.sampler.steps:
            history = self.checkpoint_manager.metadata.history_after(history, done)
        self.folder = replace(self.folder, history=history)
        self.checkpoint_manager = replace(self.checkpoint_manager, metadata=self.folder.record(*self.software))

    def _check_space(self, start: Path | None, done: int) -> None:
        with reporting("Cannot read the base model's files", InputError):
            sizes = checkpoint_bytes(self.model), export_bytes(self.job.base_model, self.dtype)
        check_space(self.folder, range(done + 1, self.sampler.steps + 1), start, *sizes, self.report.warn)

    def _train(self, trainer: Trainer, done: int) -> bool:
        """Run the steps after `done`. Return False if a callback has stopped the run."""
        steps, every = self.sampler.steps, self.config.train.eval_every
        step_runner = StepRunner(trainer, self.model, self.job.dataset, self.sampler)
        scheduler, output = LRScheduler.of(self.config.optim, steps), self.config.output
        saver = AsyncSaver(self.checkpoint_manager)
        guard = NonFiniteGuard(
            trainer, self.model, self.job.dataset, self.sampler, self.folder, self.checkpoint_manager, self.report.warn
        )
        with step_runner.prefetcher, self.report.progress(steps, done) as show:
            for step in range(done + 1, steps + 1):
                with self._profiling(step):
                    metrics, stops = step_runner.run(step, scheduler.lr(step), self.stopping.is_set)
                is_finite = math.isfinite(metrics.loss) and math.isfinite(metrics.grad_norm)
                is_due = bool(output.save_every and step % output.save_every == 0)
                # A step that may end the run, or that saves, first completes the save in flight.
                asked = self._poll(saver, wait=stops or is_due or step == steps or not is_finite)
                metrics = guard.checked(metrics)
                if self.job.eval_data and (step == steps or (every and step % every == 0 and not stops)):
                    found = evaluate(trainer, self.job.eval_data, self.sampler)
                    metrics = replace(
                        metrics, eval_loss=found.pop("eval_loss"), objective={**metrics.objective, **found}
                    )
                if self.is_rank_0:
                    self._log(metrics)
                    show(metrics)
                asked |= self._tell("on_step", metrics.line)
                asked |= metrics.eval_loss is not None and self._tell("on_evaluate", metrics.line)
                if is_due and output.async_save and not (stops or asked or step == steps):
                    saver.start(trainer, step)
                    continue
                if saves := stops or asked or is_due:
                    self._poll(saver, wait=True)
                folder = self._save(trainer, step, may_fail=step == steps and not stops) if saves else None
                asked |= folder is not None and self._tell("on_save", step, folder)
                if stops:
                    # A launcher may kill the whole job as soon as one rank exits.
                    self.trackers.close(finished=False)
                    self.mesh.barrier()
                    again = self.folder.resume_command
                    raise StopError(
                        f"Stopped by SIGTERM after step {step:,}. The checkpoint is in {folder}, and {again} resumes "
                        "from it."
                    )
                if asked and step < steps:
                    self.report.say(f"Stopped by a callback after step {step:,}. The checkpoint is in {folder}")
                    return False
        guard.check_end()
        return True

    def _poll(self, saver: AsyncSaver, *, wait: bool) -> bool:
        """Advance a save in the background. Return whether a callback asks to stop because it is complete."""
        return bool(saved := saver.poll(wait=wait)) and self._tell("on_save", *saved or ())

    def _tell(self, method: str, *arguments: object) -> bool:
        """Call the callbacks on rank 0, and return on all ranks whether one asks to stop."""
        if not self.notify:
            return False
        self.mesh.recorder.enter_scope(f"the callbacks' {method}")
        return bool(self.mesh.gather_numbers([self.is_rank_0 and self.notify(method, arguments)]).any())

    def _save(self, trainer: Trainer, step: int, *, may_fail: bool) -> Path | None:
        """Save a checkpoint. The last step's may fail, because the export can still keep the weights, or wait."""
        try:
            return self.checkpoint_manager.save(trainer, step)
        except XspError as error:
            if not may_fail or isinstance(error, CommError | NonFiniteError):
                raise
            self.report.warn(f"{error} The run goes on to its export.")
            return None

    def _log(self, metrics: Metrics) -> None:
        if not math.isfinite(metrics.eval_loss or 0.0):
            self.report.warn(f"The validation loss after step {metrics.step} is {metrics.eval_loss}.")
        line, metadata = metrics.line, self.checkpoint_manager.metadata
        self.metrics_log.append(line | {"backend": metadata.backend, "layout": metadata.layout})
        self.trackers.log(scalars(line))

    @contextmanager
    def _deferring_sigterm(self) -> Iterator[None]:
        """Record SIGTERM instead of exiting.

        The ranks share the flag after each step, so one rank's signal stops all.
        """
        before = signal.signal(signal.SIGTERM, lambda *_: self.stopping.set())
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, before)

    @contextmanager
    def _profiling(self, step: int) -> Iterator[None]:
        """Profile the step if `profile.steps` lists it.

        Starting the profiler and writing a trace are slow. The barriers keep that time out of the metrics and out of
        the watchdog's timeout.
        """
        mesh, profile = self.mesh, self.config.profile
        if step not in profile.steps:
            yield
            return
        with ExitStack() as trace:
            if mesh.rank in profile.ranks:
                trace.enter_context(mesh.backend.device.trace(self.folder.make_trace_folder(step, mesh.rank)))
            mesh.barrier()
            yield
        mesh.barrier()


def _versions(mesh: Mesh) -> dict[str, str]:
    packages = {name: package_version(name) or "unknown" for name in _RECORDED_PACKAGES}
    return {**packages, "python": platform.python_version(), **mesh.backend.versions}
