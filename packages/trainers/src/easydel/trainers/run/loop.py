"""Runs a graph's steps, with the evaluations, samples and profile around them."""

import contextlib
import json
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import jax
import numpy as np

from easydel.core.hypergraph import HyperGraph, PerEpoch, Task
from easydel.infra.base_module import EasyDeLBaseModule
from easydel.trainers.job import Job
from easydel.trainers.process import tell
from easydel.trainers.run.callbacks import EVENTS, Callbacks
from easydel.trainers.run.evaluations import Evaluations
from easydel.trainers.run.resuming import Resumption

_PROFILED_STEPS = 3
_LARGEST_WEIGHT = 65504.0  # float16's. No sound model comes near it, and one step at 1e5, typed for 1e-5, passes it.


def fit(
    graph: HyperGraph,
    job: Job,
    resumption: Resumption,
    evaluations: Evaluations,
    callbacks: Callbacks,
    before_compile: Callable[[Task, jax.stages.Lowered], None],
    profile: bool,
    deadline: float | None = None,
) -> tuple[EasyDeLBaseModule, int]:
    """Goes on from the folder's newest checkpoint, if any. Gives the trained model and the step that it reached.

    `deadline` is by `time.monotonic`.
    """
    trainer, model = job.resolved.trainer, graph["*/model"].module
    folder, fingerprint = resumption.folder, resumption.fingerprint
    graph.add("evaluations", evaluations, tags="evaluations")
    on_step, on_evaluate, on_save = (callbacks.hook(event, graph) for event in EVENTS)
    if resumption.saved is None:
        for name in "samples.jsonl", "completions.jsonl":
            (folder / name).unlink(missing_ok=True)

    def reported(evaluate: Callable[[HyperGraph], None], graph: HyperGraph) -> None:
        before = evaluations.latest.get("step")
        evaluate(graph)
        if on_evaluate and evaluations.latest.get("step") != before:
            on_evaluate(graph.global_counters.steps["train"], evaluations.latest)

    def review(graph: HyperGraph) -> None:
        reported(evaluations.evaluate, graph)
        _show_samples(graph, job, folder / "samples.jsonl")

    with _profiling(folder / "profile") as trace, resumption.noting_divergence(graph):
        every: list[tuple[int | PerEpoch, object]] = [(1, trace)] if profile else []
        times = trainer.built_in("evals_per_epoch")
        for interval in trainer.evaluation_steps, times and PerEpoch(times):
            if interval:
                every.append((interval, partial(reported, evaluations.evaluate_and_stop_if_stalled)))
        graph.run(
            [review, Task(train=True, steps=job.total_steps, tags="train", name="training", every=every), review],
            devices="auto" if model.mesh else 1,
            out_dir=folder,
            seed=trainer.seed,
            save_steps=trainer.save_steps,
            saves_per_epoch=trainer.built_in("saves_per_epoch"),
            save_total_limit=trainer.save_total_limit,
            save_interval_minutes=trainer.built_in("save_interval_minutes") or None,
            weight_limit=_LARGEST_WEIGHT,
            log_steps=trainer.log_steps,
            fingerprint=fingerprint,
            check_fingerprint=resumption.check_fingerprint,
            wandb=trainer.use_wandb and {"project": trainer.wandb_project, "config": fingerprint},
            after_step=on_step and (lambda line: on_step(line["step"], line)),
            after_save=on_save,
            before_compile=before_compile,
            time_limit=deadline and max(0.0, deadline - time.monotonic()),
        )
    model.eval()
    step, saved = graph.global_counters.steps["train"], resumption.saved
    if saved and saved.finished and saved.step == step and not graph.interrupted:
        longer = "To train further, raise its steps or epochs; to" if step == job.total_steps else "To"
        tell(f"The run in {folder} has already finished, at step {step}. {longer} start again, choose another folder.")
    if step < job.total_steps and not graph.interrupted:
        tell(f"The run stopped early, at step {step}: {evaluations.watched} had stopped improving.")
    return model, step


def _show_samples(graph: HyperGraph, job: Job, record: Path) -> None:
    model, tokenizer = graph["*/model"].module, job.tokenizer
    step = graph.global_counters.steps["train"]
    system = job.resolved.trainer.built_in("sample_system_prompt")
    for prompt in job.resolved.trainer.sample_prompts:
        pieces = model.generate(
            ids := np.array([tokenizer.encode_prompt(prompt, system)]),
            max_new_tokens=job.resolved.trainer.sample_max_new_tokens,
            use_model_defaults=False,
            eos_token_id=tokenizer.stop_ids or None,
        )
        start = 0 if job.hf_config.get("is_encoder_decoder") else ids.shape[1]
        reply = tokenizer.decode(pieces[0, start:]).strip()
        tell(f"Prompt: {prompt}\nReply {'after' if step else 'before'} training: {reply}")
        if jax.process_index() == 0:
            with record.open("a", encoding="utf-8") as file:
                file.write(json.dumps({"step": step, "prompt": prompt, "reply": reply}) + "\n")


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
