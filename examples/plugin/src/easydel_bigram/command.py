"""`easydel tokens CONFIG`."""

import argparse

from easydel.infra.elarge_model.cli import add_config_arguments, config_from_arguments


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser("easydel tokens", description="Print the most tokens that one update can see.")
    add_config_arguments(parser)
    trainer = config_from_arguments(parser.parse_intermixed_args(argv))["trainer"]
    print(trainer["total_batch_size"] * trainer["gradient_accumulation_steps"] * trainer["max_length"])
