"""`easydel compare`."""

import shutil
import sys
from pathlib import Path

from easydel.inference.host.reports import check_report, write_report
from easydel.infra.etils.terminal import Parser, say

from .comparison import Comparison
from .page import MARK, page
from .table import table

_UNBOUNDED = 10_000  # columns, for a pipe or a file


def main(argv: list[str]) -> int:
    """Sets runs and scores side by side: figures and the settings that differ; on a page, curves and replies too."""
    parser = Parser("easydel compare", description=main.__doc__)
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run folder, or a file of scores from `easydel eval`")
    parser.add_argument("--output", "-o", metavar="FILE.html", help="write one self-contained page")
    args = parser.parse_intermixed_args(argv)
    if output := args.output and Path(args.output).expanduser():
        check_report(output, MARK)
    comparison = Comparison(args.runs)
    if output:  # First, since whatever reads the table may stop early.
        write_report(output, MARK, page(comparison))
    say(table(comparison, shutil.get_terminal_size().columns if sys.stdout.isatty() else _UNBOUNDED))
    if output:
        say(f"Wrote {output}", file=sys.stderr)
    elif comparison.replies or any(side.curves for side in comparison.sides):
        say("For curves and sample replies, add --output FILE.html", file=sys.stderr)
    return 0
