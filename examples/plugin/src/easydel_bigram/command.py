"""`easydel tokens CONFIG`."""

from easydel.infra.elarge_model.cli import add_config_arguments, config_from_arguments
from easydel.infra.etils.terminal import Parser, say


def main(argv: list[str]) -> None:
    parser = Parser("easydel tokens", description="Print the most tokens that one update can see.")
    add_config_arguments(parser)
    trainer = config_from_arguments(parser.parse_intermixed_args(argv))["trainer"]
    say(trainer["total_batch_size"] * trainer["gradient_accumulation_steps"] * trainer["max_length"])
