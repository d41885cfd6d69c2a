"""Runs a graph's steps, with the evaluations, samples and profile around them."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import numpy as np

from easydel.core.hypergraph import HyperGraph, Task
from easydel.infra.base_module import EasyDeLBaseModule
from easydel.kernels import recording_choices
from easydel.trainers.job import Job
from easydel.trainers.process import tell
from easydel.trainers.run.evaluations import Evaluations
from easydel.trainers.run.resuming import Resumption

_PROFILED_STEPS = 3
_LARGEST_WEIGHT = 65504.0  # float16's. No sound model comes near it, and one step at 1e5, typed for 1e-5, passes it.


def fit(
    graph: HyperGraph, job: Job, resumption: Resumption, evaluations: Evaluations, profile: bool
) -> tuple[EasyDeLBaseModule, int]:
    """Goes on from the folder's newest checkpoint, if any. Gives the trained model and the step that it reached."""
    trainer, model = job.resolved.trainer, graph["*/model"].module
    folder, fingerprint = resumption.folder, resumption.fingerprint
    graph.add("evaluations", evaluations, tags="evaluations")

    def review(graph: HyperGraph) -> None:
        evaluations.evaluate(graph)
        _show_samples(graph, job)

    with (
        recording_choices(folder / "kernels.json"),
        _profiling(folder / "profile") as trace,
        resumption.noting_divergence(graph),
    ):
        every = [(1, trace)] if profile else []
        if trainer.evaluation_steps:
            every.append((trainer.evaluation_steps, evaluations.evaluate_and_stop_if_stalled))
        graph.run(
            [review, Task(train=True, steps=job.total_steps, tags="train", name="training", every=every), review],
            devices="auto" if model.mesh else 1,
            out_dir=folder,
            seed=trainer.seed,
            save_steps=trainer.save_steps,
            save_total_limit=trainer.save_total_limit,
            save_interval_minutes=trainer.built_in("save_interval_minutes") or None,
            weight_limit=_LARGEST_WEIGHT,
            log_steps=trainer.log_steps,
            fingerprint=fingerprint,
            check_fingerprint=resumption.check_fingerprint,
            wandb=trainer.use_wandb and {"project": trainer.wandb_project, "config": fingerprint},
        )
    model.eval()
    if (step := graph.global_counters.steps["train"]) < job.total_steps and not graph.interrupted:
        tell(f"The run stopped early, at step {step}: {evaluations.watched} had stopped improving.")
    return model, step


def _show_samples(graph: HyperGraph, job: Job) -> None:
    model, tokenizer = graph["*/model"].module, job.tokenizer
    when = "after" if graph.global_counters.steps["train"] else "before"
    system = job.resolved.trainer.built_in("sample_system_prompt")
    for prompt in job.resolved.trainer.sample_prompts:
        pieces = model.generate(
            ids := np.array([tokenizer.encode_prompt(prompt, system)]),
            max_new_tokens=job.resolved.trainer.sample_max_new_tokens,
            use_model_defaults=False,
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
