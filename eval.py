"""The same as `pe-jax eval`. Try `python eval.py --help`."""

import sys

from pe_jax.cli import main

if __name__ == "__main__":
    sys.exit(main(["eval", *sys.argv[1:]]))
