"""lm-eval's own command line, with the model `easydel`. lm-eval has no way to find a plug-in by itself."""

from lm_eval.__main__ import cli_evaluate

if __name__ == "__main__":
    cli_evaluate()
