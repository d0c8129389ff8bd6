"""Draws encodings, and prints what each costs."""

from pe_jax import storage
from pe_jax.api import encodings
from pe_jax.cli import commands, common
from pe_jax.console import stderr, stdout
from pe_jax.digests import sha256_of_examples
from pe_jax.evaluation import plots
from pe_jax.evaluation.show import figure

_COLUMNS = {"encoding": "", "parameters a layer": ",", "at the input": ",", "FLOPs a token": ",.0f"}
_COLUMNS |= {"cache, bytes a token": ",", "kernels": ""}


def main(arguments: commands.Show) -> None:
    sizes = {name: getattr(arguments, name) for name in ("heads", "head_dim", "train_length", "length")}
    rows = encodings.show(arguments.encodings, arguments.out, **sizes)
    if arguments.out is None:
        subject = sha256_of_examples(arguments.encodings, sizes)
        picture = plots.Picture.unused(storage.path("."), "encodings", subject)
        picture.save(figure.draw(rows))
    stderr.print(f"Wrote {arguments.out or picture.path}")
    if arguments.json:
        common.print_json(rows)
        return
    keys = "encoding", "parameters", "input_parameters", "flops_per_token", "cache_bytes_per_token"
    served = [", ".join(name for name, reason in row["refusals"].items() if not reason) for row in rows]
    cells = [[*map(row.get, keys), kernels] for row, kernels in zip(rows, served, strict=True)]
    title = (
        f"One layer of {arguments.heads} heads of {arguments.head_dim}, at {arguments.train_length} tokens"
    )
    common.print_table([dict(zip(_COLUMNS, line, strict=True)) for line in cells], _COLUMNS, title)
    for row in rows:
        for name, reason in row["refusals"].items():
            if reason:
                stdout.print(f"{row['encoding']}, not {name}: {reason}")
