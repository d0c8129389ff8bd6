"""Files of conversations: rows of `messages`, of a `prompt` and a `completion`, or of `input_ids` and `labels`."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from etils import epath

from pe_jax.data import text
from pe_jax.data.readers import rows, tables
from pe_jax.data.tokenizers.chat_template import Conversation, Message, Tokenised
from pe_jax.errors import UserError, require, require_choice

TABLES = ".csv", ".tsv"
SUFFIXES = (*rows.SUFFIXES, *TABLES)

_IGNORED = -100  # the label of a token that has no loss
_LISTS = "messages", "conversations", "conversation"
_COMPLETIONS = "completion", "response"
_MASKS = "completion_mask", "assistant_masks", "loss_mask"
_FIELDS = (
    *(*_LISTS, "prompt", *_COMPLETIONS, "system", "tools", "chat_template_kwargs"),
    *("input_ids", "labels", "attention_mask", *_MASKS),
)
_SHAREGPT = {"from": "role", "value": "content"}
_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool", "function", "ipython")}
_ROLES |= {"human": "user", "gpt": "assistant", "model": "assistant"}


def read(path: epath.Path, vocab_size: int) -> Iterator[Conversation | Tokenised]:
    """Each row of a file. A row of ids needs no template."""
    is_table = text.suffix(path) in TABLES
    records = tables.rows(path, "messages", "prompt", *_COMPLETIONS) if is_table else rows.read(path, _FIELDS)
    for where, record in records:
        require(isinstance(record, dict), f"{where}: expected an object with a 'messages' field")
        row = {name: value for name, value in record.items() if name in _FIELDS and value is not None}
        if "input_ids" in row and row.keys() & {"labels", *_MASKS}:
            yield _of_ids(row, vocab_size, where)
        elif row.keys() & _LISTS or ("prompt" in row and row.keys() & _COMPLETIONS):
            yield _conversation(_plain(row), where)
        else:
            fields = [name for name in record if name in row or name not in _FIELDS]
            raise UserError(
                f"{where}: expected 'messages', or 'prompt' and 'completion', or 'input_ids' and 'labels', "
                f"and the fields that have a value are {fields}"
            )


def _conversation(row: dict[str, Any], where: str) -> Conversation:
    if field := next(filter(row.__contains__, _LISTS), None):
        before, learned = [], _messages(_parsed(row[field], field, where), field, where)
    else:
        field = next(filter(row.__contains__, _COMPLETIONS))
        before = _turns(row["prompt"], "user", "prompt", where)
        learned = _turns(row[field], "assistant", field, where)
    if row.get("system") and not any(message["role"] == "system" for message in before + learned):
        before = _turns(row["system"], "system", "system", where) + before

    messages = before + learned
    # A message that opens a conversation replies to nothing.
    candidates = range(max(len(before), 1), len(messages))
    replies = [index for index in candidates if _is_learned(messages[index], where)]
    variables = _parsed(row.get("chat_template_kwargs") or {}, "chat_template_kwargs", where)
    require(isinstance(variables, dict), f"{where}: 'chat_template_kwargs' must be an object")
    tools = {"tools": _parsed(row["tools"], "tools", where)} if row.get("tools") else {}
    return Conversation(messages, replies, variables | tools, where)


def _turns(value: Any, role: str, field: str, where: str) -> list[Message]:
    """A field that is either one message's text, or a list of messages."""
    return _messages(value if isinstance(value, list) else [{"role": role, "content": value}], field, where)


def _messages(value: Any, field: str, where: str) -> list[Message]:
    require(isinstance(value, list), f"{where}: {field!r} must be a list of messages, not {value!r:.60}")
    return [_message(message, f"{where}, {field}[{index}]") for index, message in enumerate(value)]


def _message(given: Any, where: str) -> Message:
    """In the form that templates read."""
    require(isinstance(given, dict), f"{where}: expected an object with a 'role' and a 'content'")
    message = {_SHAREGPT.get(key, key): value for key, value in given.items() if value is not None}
    has_content = "content" in message or "tool_calls" in message
    require(
        "role" in message and has_content,
        f"{where}: expected a 'role' and a 'content', and it has {list(message)}",
    )
    require_choice(f"role in {where}:", role := str(message["role"]).strip().lower(), _ROLES)
    return message | {"role": _ROLES[role], "content": _content(message.get("content", ""), where)}


def _content(content: Any, where: str) -> str:
    """Text, or the text of a list of parts. A table may have stored an answer such as 42 as a number."""
    if isinstance(content, list):
        is_text = all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content)
        require(is_text, f"{where}: only text can be trained on, and its content is {content!r:.60}")
        return "".join(part["text"] for part in content)
    require(type(content) in (str, int), f"{where}: its content must be text, not {content!r:.60}")
    return str(content)


def _is_learned(message: Message, where: str) -> bool:
    """As in OpenAI's format, a `weight` of 0 keeps a reply as context."""
    weight = message.get("weight", 1)
    require(weight in (0, 1), f"{where}: a message's weight is 0 or 1, not {weight!r:.40}")
    is_empty = not (message["content"].strip() or message.get("tool_calls"))
    return message["role"] == "assistant" and weight == 1 and not is_empty


def _of_ids(row: dict[str, Any], vocab_size: int, where: str) -> Tokenised:
    """As in transformers, a label stands at the place of its own token."""
    tokens = _integers(row, "input_ids", where)
    marks = {
        name: _integers(row, name, where) for name in ("labels", "attention_mask", *_MASKS) if name in row
    }
    for name, values in marks.items():
        require(len(values) == len(tokens), f"{where}: {name!r} has another length than 'input_ids'")
    is_real = marks.pop("attention_mask", np.ones_like(tokens)) != 0
    labels = marks.pop("labels", tokens)
    is_reply = np.all([is_real, labels != _IGNORED, *marks.values()], axis=0)
    require(
        np.array_equal(labels[is_reply], tokens[is_reply]),
        f"{where}: each label must be {_IGNORED} or the id at the same place. Do not shift 'labels'",
    )
    require(
        ((tokens >= 0) & (tokens < vocab_size))[is_real].all(),
        f"{where}: an id is outside the tokenizer's 0 to {vocab_size - 1}",
    )
    return Tokenised(tokens[is_real].astype(np.int32), is_reply[is_real])


def _integers(row: dict[str, Any], field: str, where: str) -> np.ndarray:
    values = _parsed(row[field], field, where)
    is_list = isinstance(values, list) and set(map(type, values)) <= {int, bool}
    is_array = isinstance(values, np.ndarray) and values.dtype.kind in "iub"
    require(is_list or is_array, f"{where}: {field!r} must be a list of whole numbers")
    return np.asarray(values)


def _parsed(value: Any, field: str, where: str) -> Any:
    """A table may hold a list or an object as its JSON text."""
    return text.parse_json(value, f"{where}, {field}") if isinstance(value, str) else value


def _plain(value: Any, is_column: bool = False) -> Any:
    """With lists for a table's arrays, whose objects lose the null fields that they have only from other rows."""
    if isinstance(value, dict):
        members = ((key, member) for key, member in value.items() if not (is_column and member is None))
        return {key: _plain(member, is_column) for key, member in members}
    if isinstance(value, list | np.ndarray):
        return [_plain(member, isinstance(value, np.ndarray)) for member in value]
    return value.item() if isinstance(value, np.generic) else value
