"""Tokenises the corpus of a config, as training would, and prints where the result is."""

import dataclasses

from pe_jax import hosts
from pe_jax.cli import commands, common
from pe_jax.config import loading
from pe_jax.data.prepared import workers


def main(arguments: commands.Prepare) -> None:
    configs = loading.load(arguments.settings).runs
    hosts.agree({"the data": [dataclasses.replace(config.data, cache_dir=None) for config in configs]})
    with workers.shared_by(hosts):
        wholes = [config.make_task().dataset for config in configs]
    datasets = (part for whole in wholes for part in whole.parts.values() or [whole])
    rows = [
        {
            "split": split,
            "documents": sizes["records"],
            "tokens": sizes["tokens"],
            "hash": data.hash,
            "path": path,
        }
        for path, data in {str(data.folder): data for data in datasets}.items()
        for split, sizes in data.manifest["splits"].items()
    ]
    if arguments.json:
        common.print_json(rows)
    else:
        common.print_table(rows, {"split": "", "documents": ",", "tokens": ",", "path": ""})
