"""Runs lm-eval's tasks as a config's `eval` section says."""

import contextlib
import io
import json
import os
import random
import sys
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import lm_eval
import numpy as np
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
from lm_eval.utils import handle_non_serializable, simple_parse_args_string

from easydel.infra.base_module import GenerativeModule
from easydel.infra.elarge_model import Settings, find_model
from easydel.modules.decoder.tasks import CausalLM

from ..engine import LONGEST_DEFAULT
from ..host.process import tune_process
from ..host.reports import check_report, write_report
from ..loading import Opened, open_config
from .generation import room_for_prompt, sampling_params
from .model import EasyDeLLM
from .tasks import load_tasks

Names = str | Sequence[str]
Output = str | os.PathLike[str] | None
_MARK = '"model_source": "easydel"'


def evaluate(
    settings: Settings,
    tasks: Names,
    *,
    num_fewshot: int | None = None,
    output_path: Output = None,
    model: GenerativeModule | None = None,
) -> dict[str, Any]:
    """lm-eval's `results`: the figures of each task and group. `output_path` gets its whole report, as JSON.

    `model` is the config's model, if that is loaded already. It is left as it was.
    """
    if num_fewshot is not None:
        if isinstance(num_fewshot, bool) or not isinstance(num_fewshot, int) or num_fewshot < 0:
            raise ValueError(f"num_fewshot must be an integer of at least 0, not {num_fewshot!r}")
        settings = settings.with_value("eval.num_fewshot", num_fewshot)
    tune_process()
    opened = open_config(settings)
    if model is not None:
        opened = replace(opened, load=lambda: model)
    return Evaluation(opened, tasks, output_path, own_weights=model is None).run(settings.model.name_or_path)


def check(settings: Settings, tasks: Names, output_path: Output = None) -> None:
    """Raises what `evaluate` would before it loads any weights."""
    Evaluation(open_config(settings), tasks, output_path).try_prompts()


class Evaluation:
    """Making one checks all that needs no weights. lm-eval's `simple_evaluate` would load those first, and torch."""

    def __init__(self, opened: Opened, tasks: Names, output_path: Output, own_weights: bool = True) -> None:
        self._settings = settings = opened.settings
        self._output = None if output_path is None else Path(output_path).expanduser()
        if self._output:
            check_report(self._output, _MARK)
        if settings.eval.apply_chat_template:
            opened.tokenizer.template()
        elif settings.eval.fewshot_as_multiturn or settings.eval.enable_thinking:
            raise ValueError("eval.fewshot_as_multiturn and eval.enable_thinking need eval.apply_chat_template.")
        if settings.eval.batch_size:
            opened = replace(opened, settings=settings.with_value("esurge.max_num_seqs", settings.eval.batch_size))
        self._model = EasyDeLLM(opened, own_weights)
        random.seed(DEFAULT_RANDOM_SEED)  # Some tasks shuffle their choices as they load.
        np.random.seed(DEFAULT_OTHER_SEED)
        with contextlib.redirect_stdout(sys.stderr):
            self._tasks = load_tasks(tasks, settings.eval.include_path, {"pretrained": settings.model.name_or_path})
        for name, task in self._tasks["tasks"].items():
            try:
                self._configure(task)
            except ValueError as error:
                raise ValueError(f"The task {name} can't run: {error}.") from None

    def run(self, model_name: str) -> dict[str, Any]:
        chosen = self._settings.eval
        with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"os\.fork\(\) was called")  # for the bootstrap, which needs no JAX
            options = {"limit": chosen.limit, "log_samples": chosen.log_samples, **self._prompting()}
            try:
                found = lm_eval.evaluate(lm=self._model, task_dict=self._tasks, **options)
            except (ValueError, AssertionError):
                self.try_prompts()  # lm-eval's own messages name neither the task nor the setting.
                raise
        about = {"model_source": "easydel", "model_name": model_name, "lm_eval_version": lm_eval.__version__}
        whole = json.dumps(about | {"config": chosen.to_dict()} | found, default=handle_non_serializable)
        report = json.loads(whole, parse_constant=lambda _: None)  # JSON has no NaN.
        if self._output:
            write_report(self._output, _MARK, json.dumps(report, indent=2, ensure_ascii=False) + "\n")
        return report["results"]

    def try_prompts(self) -> None:
        """Builds each task's first prompt. That draws examples, so a `run` after it would not have lm-eval's."""
        options = self._prompting()
        template = self._model.apply_chat_template if options["apply_chat_template"] else None
        for name, task in self._tasks["tasks"].items():
            try:
                with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
                    task.build_all_requests(limit=1, chat_template=template, **options)
            except (ValueError, AssertionError) as error:
                shots = task.get_config("num_fewshot")
                raise ValueError(f"The task {name} can't make a prompt, with num_fewshot {shots}: {error}") from error

    def _prompting(self) -> dict[str, Any]:
        chosen = self._settings.eval
        return {
            "system_instruction": chosen.system_instruction,
            "apply_chat_template": chosen.apply_chat_template,
            "fewshot_as_multiturn": chosen.apply_chat_template and chosen.fewshot_as_multiturn is not False,
        }

    def _configure(self, task: Any) -> None:
        settings = self._settings
        if getattr(task, "UNSAFE_CODE", False):
            raise ValueError(
                "it executes what the model writes. To allow that, run "
                "`python -m easydel.inference.harness run --model easydel --confirm_run_unsafe_code`"
            )
        if getattr(task, "MULTIMODAL", False):
            raise ValueError("it has images or audio, and only text is supported")
        if task.get_config("process_results") is None:  # lm-eval only logs it, and fails or reports nothing at the end.
            for metric, function in getattr(task, "_metric_fn_list", {}).items():
                if function is None:
                    raise ValueError(f"lm-eval has no metric {metric!r}")
        if task.OUTPUT_TYPE == "generate_until":
            task.set_config("generation_kwargs", (task.get_config("generation_kwargs") or {}) | _generation(settings))
            params = sampling_params(task.get_config("generation_kwargs"), {})
            room_for_prompt(params, settings.esurge.max_model_len or LONGEST_DEFAULT)
        elif not issubclass(module := find_model(settings)[1].module, CausalLM):
            raise ValueError(f"it needs log-likelihoods, and a {module.__name__} can only generate")
        elif settings.eval.enable_thinking:
            raise ValueError("it needs log-likelihoods, which leave no place for eval.enable_thinking")
        own, asked = task.get_config("num_fewshot"), settings.eval.num_fewshot
        task.set_config("num_fewshot", (own or 0) if own == 0 or asked is None else asked)  # As in lm-eval, 0 stays.
        task.set_fewshot_seed(DEFAULT_OTHER_SEED)


def _generation(settings: Settings) -> dict[str, Any]:
    """What replaces a task's own `generation_kwargs`."""
    chosen = settings.eval
    named = {"max_gen_toks": chosen.max_new_tokens, "temperature": chosen.temperature, "top_p": chosen.top_p}
    if chosen.temperature is not None:
        named["do_sample"] = chosen.temperature > 0
    others = simple_parse_args_string(chosen.gen_kwargs) if isinstance(chosen.gen_kwargs, str) else chosen.gen_kwargs
    return {key: value for key, value in named.items() if value is not None} | dict(others or {})
