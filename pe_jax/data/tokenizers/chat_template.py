"""A model's chat template: from a conversation to its tokens, and to which of those are replies."""

import datetime
import functools
import itertools
import json
import os
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool

from pe_jax import storage
from pe_jax.data import hub, text
from pe_jax.data.tokenizers import classes, published
from pe_jax.data.tokenizers.base import Tokenizer, Tokens
from pe_jax.data.tokenizers.hugging_face import HuggingFace
from pe_jax.errors import UserError, optional, require

FILENAME = "chat_template.jinja"

Message = dict[str, Any]
Span = tuple[int, int]

_DATE = datetime.datetime(
    2024, 7, 26
)  # for a template that asks, since a run's data must not change overnight
_SECRET = secrets.token_hex(8)  # which no user's text can hold. No token depends on it.
_OPEN, _CLOSE = f"{_SECRET}open", f"{_SECRET}close"
_GENERATION_TAG = re.compile(r"\{%([-+]?)\s*(generation|endgeneration)\s*([-+]?)%\}")


class Conversation(NamedTuple):
    """The messages of one row.

    Attributes:
        replies: The indices of the messages that the loss is on.
        variables: What else the template may read, such as `tools`.
    """

    messages: Sequence[Message]
    replies: Sequence[int]
    variables: Mapping[str, Any]
    where: str


class Tokenised(NamedTuple):
    tokens: Tokens
    is_reply: Bool[np.ndarray, "length"]


class Template(NamedTuple):
    """A template's Jinja source, and the special tokens that it knows by name, such as `eos_token`."""

    source: str
    named_tokens: dict[str, str]


def find(name: str | None, tokenizers_model: str | None) -> Template | None:
    """The template in the file or the model of this name, or else that of the tokenizer's model, if it has one."""
    is_file = name is not None and not name.startswith(hub.PREFIX) and not storage.path(name).is_dir()
    model = tokenizers_model if is_file or name is None else name
    settings = published.Published(model).settings if model else {}
    texts = {key: classes.text_of(token) for key, token in settings.items() if key.endswith("_token")}
    named_tokens = {key: token for key, token in texts.items() if isinstance(token, str)}

    path = name if is_file else model and hub.find(model, FILENAME)
    source = text.read(storage.path(os.fspath(path))) if path else settings.get("chat_template")
    if isinstance(source, list):
        source = {entry["name"]: entry["template"] for entry in source}.get("default")
    require(source or name is None, f"task.template={name} has no chat template")
    return Template(source, named_tokens) if source else None


class ChatTokenizer:
    """Gives the tokens of transformers' `apply_chat_template`, except that text in a message is never a special token.

    Each special token has a secret alias, which a second tokenizer takes for one token. The aliases replace only what
    the template itself writes. So the text is tokenised whole, with the same spaces around special tokens as ever.
    """

    def __init__(self, template: Template, tokenizer: Tokenizer) -> None:
        require(isinstance(tokenizer, HuggingFace), "a chat template needs a public model's tokenizer")
        self._template, self._render = template, _compiled(template.source).render

        spec = json.loads(tokenizer.content)
        added = spec.get("added_tokens") or []
        specials = [token for token in added if token["special"]]
        self._aliases = {token["content"]: f"<{_SECRET}:{token['id']}>" for token in specials}
        self._escapes = {token["content"]: f"{_SECRET}x{token['id']}x" for token in specials}
        self._unescaped = {escape: special for special, escape in self._escapes.items()}
        self._special = re.compile(
            "|".join(map(re.escape, sorted(self._aliases, key=len, reverse=True))) or "(?!)"
        )

        aliases = [
            token | {"id": number, "content": self._aliases[token["content"]], "special": False}
            for number, token in enumerate(specials, tokenizer.vocab_size)
        ]
        self._aliased = HuggingFace(json.dumps(spec | {"added_tokens": added + aliases}).encode())
        self._real_ids = np.arange(self._aliased.vocab_size, dtype=np.int32)
        for token in specials:
            self._real_ids[self._aliased.first([self._aliases[token["content"]]])] = token["id"]

    def encode(self, conversations: Sequence[Conversation]) -> Iterator[Tokenised]:
        """The tokens of each conversation. Its replies include whatever the template ends a turn with."""
        rendered = [self._with_replies(conversation) for conversation in conversations]
        encoded = self._aliased.encode_batch([whole for whole, _ in rendered])
        for (whole, spans), tokens in zip(rendered, encoded, strict=True):
            is_reply = np.zeros(len(tokens), bool)
            for reply in self._aliased.spans(whole, tokens, [span for span in spans if span[0] < span[1]]):
                is_reply[reply] = True
            yield Tokenised(self._real_ids[tokens], is_reply)

    def prompt(self, messages: Sequence[Message]) -> Tokens:
        """The tokens after which the model is to reply."""
        rendered = self._text(Conversation(messages, (), {}, "the prompt"), len(messages), prompts=True)
        return self._real_ids[self._aliased.encode(_without_marks(rendered))]

    @functools.cached_property
    def end_of_reply(self) -> int | None:
        """The special token that the template puts after a reply, if any."""
        messages = [{"role": "user", "content": "?"}, {"role": "assistant", "content": f"{_SECRET}reply"}]
        rendered = self._text(Conversation(messages, (), {}, "a short conversation"), len(messages))
        alias = re.search(rf"{_SECRET}reply.*?<{_SECRET}:(\d+)>", rendered, re.DOTALL)
        return int(alias[1]) if alias else None

    def _with_replies(self, conversation: Conversation) -> tuple[str, list[Span]]:
        whole = self._text(conversation, len(conversation.messages))
        if _OPEN in whole:
            return _without_marks(whole), _marked_spans(whole, conversation)
        return whole, [self._span_of(conversation, index, whole) for index in conversation.replies]

    def _span_of(self, conversation: Conversation, index: int, whole: str) -> Span:
        """What a reply adds to its prompt. A template may write the last turn otherwise than it does earlier ones."""
        prompt = self._text(conversation, index, prompts=True)
        start = len(os.path.commonprefix([prompt, whole]))  # noqa: RUF071
        through = self._text(conversation, index + 1)
        is_found = start == len(prompt) or whole.startswith(self._text(conversation, index))
        if is_found and whole.startswith(through):
            return start, len(through)
        ending = f"<{_SECRET}:{self.end_of_reply}>"
        require(
            is_found and ending in whole[start:],
            f"{conversation.where}: the chat template rewrites earlier turns, so its replies cannot be found. "
            "Give task.template a copy that has {% generation %} and {% endgeneration %} around each reply",
        )
        return start, whole.index(ending, start) + len(ending)

    def _text(self, conversation: Conversation, count: int, *, prompts: bool = False) -> str:
        """The text of the first `count` messages, with an alias for each special token of the template's."""
        given = self._escaped({**conversation.variables, "messages": list(conversation.messages[:count])})
        defaults = {"tools": None, "documents": None, **self._template.named_tokens}
        try:
            rendered = self._render(defaults | given | {"add_generation_prompt": prompts})
        except Exception as error:  # a template is a program, and may fail in any way
            raise UserError(f"{conversation.where}: the chat template failed: {error}") from None
        rendered = self._special.sub(lambda special: self._aliases[special[0]], rendered)
        return re.sub(rf"{_SECRET}x\d+x", lambda escape: self._unescaped[escape[0]], rendered)

    def _escaped(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._special.sub(lambda special: self._escapes[special[0]], value)
        if isinstance(value, dict):
            return {self._escaped(key): self._escaped(member) for key, member in value.items()}
        return list(map(self._escaped, value)) if isinstance(value, list) else value


def _compiled(source: str) -> Any:
    """The template in Jinja's sandbox, with the options and helpers that templates are written for."""
    jinja, sandbox = optional("jinja2", "hf"), optional("jinja2.sandbox", "hf")

    def fail(message: str) -> None:
        raise jinja.TemplateError(message)

    def as_filter(tag: re.Match) -> str:
        return f"{{%{tag[1]} {'filter generation' if tag[2] == 'generation' else 'endfilter'} {tag[3]}%}}"

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.filters["generation"] = lambda reply: _OPEN + reply + _CLOSE
    environment.globals |= {"raise_exception": fail, "strftime_now": lambda form: _DATE.strftime(form)}
    try:
        return environment.from_string(_GENERATION_TAG.sub(as_filter, source))
    except jinja.TemplateSyntaxError as error:
        raise UserError(f"line {error.lineno} of the chat template is not valid Jinja: {error}") from None


def _without_marks(rendered: str) -> str:
    return rendered.replace(_OPEN, "").replace(_CLOSE, "")


def _marked_spans(rendered: str, conversation: Conversation) -> list[Span]:
    """The spans that the template put in `{% generation %}`, less those of messages that are not to be learned."""
    edges = list(itertools.accumulate(map(len, re.split(f"{_OPEN}|{_CLOSE}", rendered)[:-1])))
    spans = list(zip(edges[::2], edges[1::2], strict=True))
    turns = [index for index, message in enumerate(conversation.messages) if message["role"] == "assistant"]
    if list(conversation.replies) == turns:
        return spans
    require(
        len(spans) == len(turns),
        f"{conversation.where}: only some of its {len(turns)} replies are to be learned, and the chat template "
        f"marks {len(spans)} spans, which cannot be matched with them",
    )
    return [span for index, span in zip(turns, spans, strict=True) if index in conversation.replies]
