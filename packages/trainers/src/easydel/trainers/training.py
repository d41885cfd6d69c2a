"""`easydel train`: from a config to a run folder."""

import contextlib
import logging
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from easydel.core.hypergraph import HyperGraph, Task, check_resume, lock_run_folder
from easydel.infra.elarge_model import resolve_config
from easydel.kernels import recording_choices
from easydel.trainers.data.cache import digest
from easydel.trainers.evaluation import Evaluations
from easydel.trainers.job import Job, tell
from easydel.trainers.run import record
from easydel.trainers.shipping import export_folder
from easydel.trainers.shipping.exporting import check_destination, write_model
from easydel.trainers.step.assembly import assemble

logger = logging.getLogger(__name__)

_PROFILED_STEPS = 3
_OUTPUTS = ("export", "adapter", "best", "checkpoints", "metrics.jsonl", "loss.png", "tensorboard", "kernels.json")


@dataclass(frozen=True)
class TrainResult:
    model: Any
    folder: Path
    step: int
    evaluation: dict[str, float]
    """The latest held-out figures, as metrics.jsonl has them. Empty with no held-out rows."""
    interrupted: int | bool | None
    """The signal, or True for the stop event, that ended the run early. Nothing is exported then."""


def train(config: Any, *, profile: bool = False) -> TrainResult:
    """Trains as a config says, given as a path or a mapping, and resumes if its run folder has a checkpoint.

    With `profile`, a trace of the three steps after the first goes to the run folder's `profile`.
    """
    config = resolve_config(config)
    settings = config["trainer"]
    folder = Path(settings["save_directory"]).expanduser()
    _check_usable(folder)
    job = Job.prepare(config)
    evaluations = Evaluations(job, folder)
    fingerprint = record.fingerprint(job)
    with lock_run_folder(settings["save_directory"]), contextlib.ExitStack() as stack:
        run = digest([fingerprint, job.total_steps])
        if (resumed := check_resume(folder, fingerprint)) is None:
            _check_nothing_is_lost(folder, run)
        _check_length(job, folder, resumed)
        check_destination(folder / "export", config, job.tokenizer, force=True)
        tell(job.data.summary())
        graph = assemble(job)
        record.write_config(folder, job.config)
        stack.enter_context(recording_choices(folder / "kernels.json"))
        graph.add("evaluations", evaluations, tags="evaluations")

        every = [(1, stack.enter_context(_profiling(folder / "profile")))] if profile else []
        if settings["evaluation_steps"]:
            every.append((settings["evaluation_steps"], evaluations.evaluate_and_stop_if_stalled))

        def review(graph: HyperGraph) -> None:
            evaluations.evaluate(graph)
            _show_samples(graph, job)

        graph.run(
            [review, Task(train=True, steps=job.total_steps, tags="train", name="training", every=every), review],
            out_dir=folder,
            seed=settings["seed"],
            save_steps=settings["save_steps"],
            save_total_limit=settings["save_total_limit"],
            log_steps=settings["log_steps"],
            fingerprint=fingerprint,
            wandb=settings["use_wandb"] and {"project": settings["wandb_project"], "config": fingerprint},
            **record.devices(graph),
        )
        model = graph["*/model"].module
        model.eval()
        if not graph.interrupted:
            if (step := graph.global_counters.steps["train"]) < job.total_steps:
                tell(f"The run stopped early, at step {step}: {evaluations.watched} had stopped improving.")
            write_model(model, job.tokenizer, config["model"], folder / "export", folder / "adapter", run)
            tell(f"The trained model is in {folder / 'export'}")
    return TrainResult(model, folder, graph.global_counters.steps["train"], evaluations.latest, graph.interrupted)


def _check_usable(folder: Path) -> None:
    """Finds out whether the run folder can be written, without making it."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise OSError(f"trainer.save_directory: can't write {folder}: {nearest}: {error.strerror}.") from None
    if (folder / "config.json").exists():
        record.read_config(folder)  # The run must not replace a model's config.json, or a user's.


def _check_nothing_is_lost(folder: Path, run: str) -> None:
    """With no checkpoint to resume from, a run writes all its outputs anew."""
    taken = [name for name in _OUTPUTS if (path := folder / name).is_file() or any(path.glob("*"))]
    cure = "Move them away, or set trainer.save_directory to another folder."
    if taken and not (folder / "config.json").exists():
        raise FileExistsError(
            f"{folder} is not a run folder, and training would replace its {', '.join(taken)}. {cure}"
        )
    if {"export", "adapter"} & set(taken) and export_folder.made_by(folder / "export") != run:
        raise FileExistsError(
            f"{folder} has the results of another run, and no checkpoint to resume from. "
            f"Training would replace its {', '.join(taken)}. {cure}"
        )


def _check_length(job: Job, folder: Path, resumed: int | None) -> None:
    if resumed is None:
        return
    settings = job.settings
    if resumed > job.total_steps:
        raise ValueError(
            f"{folder} has reached step {resumed}, beyond this config's {job.total_steps} steps. "
            "Raise the limit, or start afresh in another folder."
        )
    before = record.read_config(folder)["trainer"] if (folder / "config.json").exists() else settings
    changed = any(before[key] != settings[key] for key in ("max_training_steps", "num_train_epochs"))
    if changed and (settings["scheduler"] != "None" or settings["warmup_ratio"]):
        logger.warning("The run's length has changed: the schedule is stretched to end at step %d.", job.total_steps)


def _show_samples(graph: HyperGraph, job: Job) -> None:
    model, tokenizer = graph["*/model"].module, job.tokenizer
    when = "after" if graph.global_counters.steps["train"] else "before"
    for prompt in job.settings["sample_prompts"]:
        pieces = model.generate(
            ids := np.array([tokenizer.encode_prompt(prompt)]),
            max_new_tokens=job.settings["sample_max_new_tokens"],
            do_sample=False,
            eos_token_id=tokenizer.stop_ids or None,
        )
        start = 0 if job.hf_config.get("is_encoder_decoder") else ids.shape[1]
        tell(f"Prompt: {prompt}\nReply {when} training: {tokenizer.decode(pieces[0, start:]).strip()}")


@contextlib.contextmanager
def _profiling(folder: Path) -> Iterator[Callable[[HyperGraph], None]]:
    """Gives a function to call after each step. The first step, which compiles, is left out of the trace."""
    steps = 0
    with contextlib.ExitStack() as trace:

        def after_step(graph: HyperGraph) -> None:
            nonlocal steps
            steps += 1
            if steps == 1:
                trace.callback(tell, f"The profile is in {folder}: open it with XProf or ui.perfetto.dev.")
                trace.enter_context(jax.profiler.trace(folder))
            elif steps > _PROFILED_STEPS:
                trace.close()

        yield after_step
