"""Talking to a trained model through its chat template."""

import dataclasses
from collections.abc import Sequence

from pe_jax.data import chats
from pe_jax.data.tokenizers import Tokens, chat_template
from pe_jax.errors import UserError
from pe_jax.evaluation.loaded import LoadedModel
from pe_jax.runs.model_source import ModelSource


def trained_with(source: ModelSource) -> chat_template.Template | None:
    """The template of a run of `task=chat`."""
    return None if source.stored is None else chats.recorded_template(source.stored.manifest["data"])


def asked(
    source: ModelSource, loaded: LoadedModel, prompts: Sequence[str]
) -> tuple[LoadedModel, list[Tokens]]:
    """The model, set to stop at the end of its reply, and the tokens of each prompt as a user's message."""
    template = trained_with(source) or chat_template.find(None, source.origin())
    if template is None:
        raise UserError(f"{source.name} has no chat template")
    tokenizer = chat_template.ChatTokenizer(template, loaded.tokenizer)
    stop_tokens = loaded.stop_tokens or (loaded.tokenizer.separator,)
    if tokenizer.end_of_reply is not None:
        stop_tokens += (tokenizer.end_of_reply,)
    tokens = [tokenizer.prompt([{"role": "user", "content": prompt}]) for prompt in prompts]
    return dataclasses.replace(loaded, stop_tokens=stop_tokens), tokens
