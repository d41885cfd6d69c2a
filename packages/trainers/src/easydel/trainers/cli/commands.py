"""The commands of `easydel` that need JAX. Each reads its arguments before it imports anything heavy."""

import argparse
import sys
from collections.abc import Callable

from easydel import trainers
from easydel.inference.cli import add_model_arguments, add_reply_arguments
from easydel.infra.elarge_model.cli import add_config_arguments, settings_from_arguments
from easydel.infra.elarge_model.exports import EXPORT_FORMATS, ExportForm
from easydel.infra.etils.terminal import Parser, say
from easydel.trainers.refusal import suggesting_a_command

_LAUNCH_OPTIONS = {
    "nnodes": (str, "N", "machines, or MIN:MAX to take the number that the scheduler gave (default: 1)"),
    "node_rank": (int, "N", "this machine's number, from 0"),
    "master_addr": (str, "HOST", "the address of machine 0 (default: 127.0.0.1)"),
    "master_port": (int, "PORT", "a free port on machine 0"),
    "nproc_per_node": (int, "N", "processes on each machine (default: one, with all its devices)"),
    "max_restarts": (int, "N", "how often to go on from the last checkpoint after a process fails (default: 0)"),
}


def train(argv: list[str]) -> int:
    """Trains as CONFIG says. The same command again resumes."""
    parser = _parser("train", train)
    add_config_arguments(parser)
    parser.add_argument("--profile", action="store_true", help="trace three steps into the run folder's profile/")
    launching = parser.add_argument_group("several processes", "srun, mpirun and TPU pods need none of these")
    for name, (kind, metavar, meaning) in _LAUNCH_OPTIONS.items():
        launching.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar=metavar, help=meaning)
    args = parser.parse_intermixed_args(argv)
    settings = settings_from_arguments(args)
    if options := {name: value for name in _LAUNCH_OPTIONS if (value := getattr(args, name)) is not None}:
        from easydel.core.hypergraph import ElasticLauncher
        from easydel.trainers.data import check_sources

        if (launcher := ElasticLauncher(**options, tee="3")).needs_workers:
            check_sources(settings)  # No restart would mend this.
            command = [sys.executable, "-m", "easydel.infra.elarge_model", "train", *argv]
            return launcher.launch(command, settings.trainer.save_directory)
    with suggesting_a_command("train", argv, args.overrides):
        return trainers.train(settings, profile=args.profile).exit_status


def export(argv: list[str]) -> None:
    """Writes a checkpoint as a Hugging Face folder, a PEFT adapter or a GGUF file."""
    parser = _parser("export", export)
    parser.add_argument("run", metavar="RUN", help="a run folder, or one of its checkpoints")
    parser.add_argument("out", metavar="OUT", help="the folder to write; for GGUF, also a name that ends in .gguf")
    parser.add_argument("--checkpoint", metavar="STEP", help="a step, or `best`; the default is the newest")
    parser.add_argument("--force", action="store_true", help="also replace files that are not of an earlier export")
    parser.add_argument("--format", choices=EXPORT_FORMATS, default="hf", help="default: hf, with any adapter merged")
    parser.add_argument("--dtype", help="fp32, bf16 or fp16; fp8 for hf; q8_0 for gguf (default: as it was trained)")
    args = parser.parse_args(argv)
    form = ExportForm.of(args.format, args.dtype)._asdict()
    say(f"The model is in {trainers.export(args.run, args.out, args.checkpoint, force=args.force, **form)}")


def push(argv: list[str]) -> None:
    """Uploads a model to the Hugging Face Hub, with the token of `hf auth login` or HF_TOKEN."""
    parser = _parser("push", push)
    parser.add_argument("folder", metavar="FOLDER", help="an export, an adapter, a run folder or a GGUF file")
    parser.add_argument("repo", metavar="REPO", help="OWNER/NAME; it is made if it doesn't exist")
    parser.add_argument("--public", action="store_true", help="let anyone see it")
    args = parser.parse_args(argv)
    say(f"The model is at {trainers.push(args.folder, args.repo, public=args.public)}")


def generate(argv: list[str]) -> None:
    """Streams a model's reply. Sampling follows the model's generation config unless set here."""
    parser = _parser("generate", generate)
    add_model_arguments(parser, overrides=False)
    parser.add_argument("--prompt", required=True, metavar="TEXT", help="put in the chat template, if there is one")
    add_reply_arguments(parser, max_new_tokens=256)
    parser.add_argument("--dtype", default="fp32", help="of weights and computation (default: fp32)")
    sampling = vars(parser.parse_args(argv))
    name, adapter, prompt, system, dtype = map(sampling.pop, ("model", "adapter", "prompt", "system", "dtype"))
    if sampling["temperature"] == 0:
        sampling |= {"do_sample": False, "temperature": None}
    elif any(sampling[key] is not None for key in ("temperature", "top_k", "top_p")):
        sampling["do_sample"] = True

    from easydel.inference.loading import open_model
    from easydel.trainers.cli.reply import stream_reply

    opened = open_model(name, adapter=adapter, overrides=[f"loader.dtype={dtype}"])
    stream_reply(opened, prompt, system, lambda text: say(text, end=""), **sampling)
    say()


def _parser(name: str, command: Callable[[list[str]], object]) -> argparse.ArgumentParser:
    return Parser(f"easydel {name}", description=command.__doc__)
