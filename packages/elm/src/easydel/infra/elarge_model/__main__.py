"""`python -m easydel.infra.elarge_model` is the `easydel` command."""

import sys

from .cli import main

if __name__ == "__main__":
    sys.exit(main())
