"""`easydel eval MODEL --tasks A,B`."""

import json

from easydel.infra.etils.terminal import Parser, say

from ..cli import add_model_arguments


def command(argv: list[str]) -> int:
    """Runs lm-eval's tasks on a model, and prints their results as JSON."""
    parser = Parser("easydel eval", description=command.__doc__)
    add_model_arguments(parser, overrides=True)
    parser.add_argument("--tasks", required=True, metavar="A,B", help="names, patterns such as 'arc_*', or YAML files")
    parser.add_argument("--include-path", action="append", metavar="DIR", help="a folder of your own task files")
    parser.add_argument("--num-fewshot", type=int, metavar="N", help="examples before each question")
    parser.add_argument("--limit", type=number, metavar="N", help="rows of each task; below 1, a share of them")
    parser.add_argument("--output", metavar="FILE.json", help="keep lm-eval's whole report, for `easydel compare`")
    args = parser.parse_intermixed_args(argv)
    given = {
        key: value for key in ("include_path", "num_fewshot", "limit") if (value := getattr(args, key)) is not None
    }

    from ..loading import open_model
    from .evaluation import Evaluation

    overrides = [*args.overrides, f"eval={json.dumps(given, ensure_ascii=False)}"]
    opened = open_model(args.model, adapter=args.adapter, overrides=overrides)
    say(json.dumps(Evaluation(opened, args.tasks, args.output).run(args.model), indent=2))
    return 0


def number(text: str) -> int | float:
    return int(text) if text.isdecimal() else float(text)
