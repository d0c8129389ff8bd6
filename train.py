"""The same as `pe-jax train`. Try `python train.py --help`."""

import sys

from pe_jax.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
