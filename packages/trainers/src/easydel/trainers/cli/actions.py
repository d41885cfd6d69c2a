"""`easydel run`: a config's actions, in order. What can be known to fail is refused before the first."""

import contextlib
import gc
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from easydel import trainers
from easydel.inference.cli import check_can_serve, serve_opened
from easydel.infra.elarge_model import Settings, load_elm_config, normalize, to_jsonable
from easydel.infra.elarge_model.cli import add_config_arguments
from easydel.infra.elarge_model.exports import ExportForm
from easydel.infra.elarge_model.files import storage, writing
from easydel.infra.elarge_model.validation import inspect_config
from easydel.infra.etils.terminal import Parser, say
from easydel.trainers.refusal import suggesting_a_command

if TYPE_CHECKING:
    from easydel.inference.loading import Opened

_COPIES = {"to_json": "json", "to_yaml": "yaml"}


def run(argv: list[str]) -> int:
    """Carries out the config's actions in order."""
    parser = Parser("easydel run", description=run.__doc__)
    add_config_arguments(parser)
    args = parser.parse_intermixed_args(argv)
    inspection = inspect_config(args.config, args.overrides)
    settings = (inspection.for_scoring() if inspection.settings.runs_tasks else inspection).accept()
    actions = [next(iter(one.items())) if isinstance(one, dict) else (one, None) for one in settings.actions]
    config = normalize(inspection.document.data)
    # A copy that wrote copies would replace itself when it ran.
    copy = {**config, "actions": [one for one in settings.actions if isinstance(one, str) or "eval" in one]}
    for name, options in actions:
        _check(name, options, settings, copy, args.config)

    folder, trained = Path(settings.trainer.save_directory).expanduser(), False
    for name, options in actions:
        match name:
            case "validate":
                say(f"{args.config}: ok")
            case "print":
                say(json.dumps(to_jsonable(config), indent=2))
            case "to_json" | "to_yaml":
                storage.write_text(options, writing.dumps_for(options, copy, _COPIES[name]))
                say(f"The config is in {options}")
            case "train":
                with suggesting_a_command("run", argv, args.overrides):
                    if status := trainers.train(settings).exit_status:
                        return status
                trained = True
            case "eval":
                say(json.dumps(_run_tasks(settings, trained, options) if options else trainers.evaluate(settings)))
            case "export":
                form = ExportForm.configured(settings.trainer)._asdict()
                say(f"The model is in {trainers.export(folder, folder / 'export', **form)}")
            case "serve":
                served = settings.trainer.save_directory if trained else settings.model.name_or_path
                return serve_opened(_open(settings, trained), served)
    return 0


def _check(name: str, options: Any, settings: Settings, copy: dict[str, Any], source: str) -> None:
    if name == "serve":
        check_can_serve(settings.serve)
    elif name == "eval" and options:
        from easydel.inference import harness

        harness.check(settings, options["tasks"], options["output_path"])
    elif name in _COPIES:
        writing.dumps_for(options, copy, _COPIES[name])
        is_source = Path(options).expanduser().resolve() == Path(source).expanduser().resolve()
        if is_source or not _is_ours_to_write(options, _COPIES[name]):
            raise FileExistsError(
                f"{name} would replace {options}, which it didn't write. Move it, or name another file."
            )


def _is_ours_to_write(file: str, syntax: str) -> bool:
    """Whether nothing is there, or a config just as these actions write one, with no comment or layout to lose."""
    with contextlib.suppress(ValueError):
        try:
            return storage.read_text(file) == writing.dumps(load_elm_config(file), syntax)
        except FileNotFoundError:
            return True
    return False


def _run_tasks(settings: Settings, trained: bool, options: dict[str, Any]) -> dict[str, Any]:
    from easydel.inference import harness

    return harness.evaluate(_open(settings, trained).settings, **options)


def _open(settings: Settings, trained: bool) -> "Opened":
    """What an earlier action has trained, or else the config's model."""
    from easydel.inference.host.process import tune_process
    from easydel.inference.loading import open_config
    from easydel.trainers.shipping.opening import open_trained

    tune_process()
    gc.collect()  # The engine sizes its cache by the memory that is free.
    return open_trained(settings) if trained else open_config(settings)
