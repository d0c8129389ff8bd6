import json

import pytest

from pe_jax.cli import main


@pytest.fixture
def rows(capsys):
    """Gives the JSON of an evaluation."""

    def of(*arguments):
        capsys.readouterr()
        assert main(["eval", *map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return of
