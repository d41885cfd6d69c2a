"""`easydel convert`."""

import os
import sys

from easydel.infra.etils.terminal import Parser, say

from .. import convert
from ..convert.trl import RATES
from ..convert.trl_teachers import METHODS
from ..files import storage, writing
from ..problems import dotted


def command(argv: list[str]) -> int:
    """turn a config of Axolotl, LLaMA-Factory or TRL into ours"""
    parser = Parser("easydel convert", description=command.__doc__)
    parser.add_argument("file", nargs="?", metavar="FILE", help="their YAML or JSON file")
    parser.add_argument("-o", "--output", metavar="OUT", help="a YAML, JSON or TOML file; unset, YAML is printed")
    parser.add_argument("--force", action="store_true", help="replace OUT if it is there")
    parser.add_argument("--devices", type=int, metavar="N", help="how many it ran on, since their batch is for each")
    parser.add_argument("--from", dest="peer", type=str.lower, choices=convert.DIALECTS, help="unset: from its keys")
    methods = *RATES, *METHODS
    parser.add_argument("--method", choices=methods, help="the command of TRL's that it is for; unset: worked out")
    parser.add_argument("--table", action="store_true", help="print what becomes of each key")
    args = parser.parse_args(argv)
    if args.table:
        say(convert.markdown(), end="")
        return 0
    if args.file is None:
        parser.error("the following arguments are required: FILE")
    if args.devices is not None and args.devices < 1:
        parser.error("--devices must be at least 1")

    result = convert.convert(args.file, args.devices, args.peer, args.method)
    syntax = storage.syntax_of(args.output, "") if args.output else "yaml"
    text = writing.dumps(result.config, syntax)
    if result.unsupported and syntax != "json":  # The file outlives the terminal.
        keys = dict.fromkeys(ascii(dotted(problem.path))[1:-1] for problem in result.unsupported if problem.path)
        text = f"# Not converted in full. Unsupported: {', '.join(keys) or 'see easydel validate'}\n{text}"
    if args.output:
        _write(args.output, text, args.file, args.force)
    else:
        say(text, end="")
    for note in result.notes:
        say(f"note: {note}", file=sys.stderr)
    if result.no_effect:
        say(f"no effect: {', '.join(result.no_effect)}", file=sys.stderr)
    for problem in result.unsupported:
        say(f"unsupported: {problem}", file=sys.stderr)
    if args.output:
        but = ", without what is unsupported" if result.unsupported else ""
        say(f"{args.output}: written from {result.peer}'s config{but}", file=sys.stderr)
    return int(bool(result.unsupported))


def _write(output: str, text: str, source: str, force: bool) -> None:
    if storage.identity(output) == storage.identity(source):
        raise ValueError(f"{output} is the file being converted; name another")
    path = os.path.expanduser(output)
    if "://" in output or (os.path.exists(path) and not os.path.isfile(path)):
        raise ValueError(f"{output} is not a local file; without -o the config is printed")
    if not force and os.path.exists(path):
        with open(path, "rb") as file:
            if file.read(len(text.encode()) + 1) not in (b"", text.encode()):
                raise ValueError(f"{output} is there already; pass --force to replace it")
    storage.write_text(output, text)
