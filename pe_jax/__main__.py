"""`python -m pe_jax` is the `pe-jax` command."""

import sys

from pe_jax.cli import main

if __name__ == "__main__":
    sys.exit(main())
