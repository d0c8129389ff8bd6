"""Follows a `data.tokenizer` that names a run back to where the tokenizer came from."""

import yaml

from pe_jax import run_layout, storage
from pe_jax.data import hub, text


def first_name(name: str) -> str:
    """The `data.tokenizer` of the earliest run that is still there, among those that passed this tokenizer on."""
    seen = set()
    while name not in seen and not name.startswith(hub.PREFIX) and run_layout.is_run(storage.path(name)):
        seen.add(name)
        name = yaml.safe_load(text.read(storage.path(name) / run_layout.CONFIG))["data"]["tokenizer"]
    return name


def model_of(name: str) -> str | None:
    """The public model whose tokenizer this is, as `hub` takes it, if there is one."""
    model = first_name(name).removesuffix(f"/{hub.CONFIG}")
    is_model = model.startswith(hub.PREFIX) or (
        storage.is_local(model) and hub.find(model, "tokenizer_config.json")
    )
    return model if is_model else None
