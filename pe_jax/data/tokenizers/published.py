"""What transformers' `AutoTokenizer` makes of a model's files, which may disagree with each other."""

import json
from typing import Any

from pe_jax.data import hub
from pe_jax.data.tokenizers import classes
from pe_jax.data.tokenizers.classes import Settings, Spec
from pe_jax.errors import require

SPEC, CONFIG = "tokenizer.json", "tokenizer_config.json"

_FLAGS = "single_word", "lstrip", "rstrip", "special"


def stated_settings(name: str) -> Settings:
    """Those of `tokenizer_config.json`. If that is too old to list the added tokens, `special_tokens_map.json` wins."""
    settings = _settings(name, CONFIG)
    if "added_tokens_decoder" in settings:
        return settings

    def typed(token: Any) -> Any:
        is_token = isinstance(token, dict) and "content" in token
        return token | {"__type": "AddedToken", "special": True} if is_token else token

    tokens = _settings(name, "special_tokens_map.json")
    return settings | {
        key: list(map(typed, x)) if isinstance(x, list) else typed(x) for key, x in tokens.items()
    }


class Published:
    """The tokenizer of `hf:NAME` or of a folder.

    Attributes:
        kind: The class that rebuilds it, or None if `tokenizer.json` is used as it stands.
        settings: Those of the files, over the defaults of that class.
        unknown_class: The name of a class that the files ask for, and that we cannot follow.
    """

    def __init__(self, name: str) -> None:
        self._name, self._content = name, hub.file(name, SPEC).read_bytes()
        self._spec, stated, config = (
            json.loads(self._content),
            stated_settings(name),
            _settings(name, hub.CONFIG),
        )
        named = str(stated.get("tokenizer_class") or config.get("tokenizer_class") or "").removesuffix("Fast")
        model_type = str(config.get("model_type"))
        chosen = classes.FORCED.get(model_type) or named or classes.USUAL.get(model_type, classes.PLAIN)
        if chosen == "LlamaTokenizer" and b'"ByteLevel"' in self._content:  # as Llama 3's descendants name it
            chosen = classes.PLAIN

        self.kind = classes.CLASSES.get(chosen)
        self.unknown_class = None if self.kind or chosen in classes.PLAIN_NAMES else chosen
        if self.kind and self.kind.steps(self.kind.defaults)["model"]["type"] != _algorithm(self._spec):
            self.kind, self.unknown_class = None, named if chosen == named else None
        self.settings = (self.kind.defaults if self.kind else {}) | stated

    def require_known_class(self) -> None:
        require(
            self.unknown_class is None,
            f"{self._name}: transformers would rebuild its {SPEC} as a {self.unknown_class}, which is not supported. "
            f'To use that file as it stands, set "tokenizer_class" to "PreTrainedTokenizerFast" in {CONFIG}',
        )

    def content(self) -> bytes:
        """A `tokenizer.json` that gives transformers' ids. It is the file itself wherever that does."""
        spec = self._spec | {"added_tokens": self._added_tokens()}
        if self.kind is not None:
            steps = self.kind.steps(self.settings)
            pieces = {key: x for key, x in self._spec["model"].items() if key in ("vocab", "merges")}
            spec |= steps | {"model": steps["model"] | pieces}
        return self._content if _behaviour(spec) == _behaviour(self._spec) else json.dumps(spec).encode()

    def _added_tokens(self) -> list[Spec]:
        """Each has the id that it has already, or else the next that is free, whatever id the files state."""
        in_spec = {token["id"]: token for token in self._spec.get("added_tokens") or []}
        if "added_tokens_decoder" in self.settings:
            listed = {int(number): token for number, token in self.settings["added_tokens_decoder"].items()}
        else:
            specials = self._special_texts()
            texts = _settings(self._name, "added_tokens.json")
            listed = {
                n: {"content": text, "special": text in specials} for text, n in texts.items()
            } | in_spec

        vocab = self._spec["model"]["vocab"]
        ids = dict(vocab) if isinstance(vocab, dict) else {piece: n for n, (piece, _) in enumerate(vocab)}
        added, next_id = {}, len(vocab)
        for token in [*([] if self.kind else in_spec.values()), *(listed[n] for n in sorted(listed))]:
            text, flags = token["content"], {flag: token.get(flag, False) for flag in _FLAGS}
            number = ids.setdefault(text, next_id)
            next_id = max(next_id, number + 1)
            is_normalized = token.get("normalized", not flags["special"])
            added[number] = {"id": number, "content": text, "normalized": is_normalized, **flags}
        return [added[number] for number in sorted(added)]

    def _special_texts(self) -> list[Any]:
        named = [token for key, token in self.settings.items() if key.endswith("_token")]
        extra = (
            self.settings.get("extra_special_tokens") or self.settings.get("additional_special_tokens") or []
        )
        return [classes.text_of(token) for token in (*named, *extra)]


def _settings(name: str, filename: str) -> Settings:
    return hub.settings(hub.find(name, filename))


def _algorithm(spec: Spec) -> str:
    """Older files do not state it."""
    model = spec["model"]
    is_word_piece = "max_input_chars_per_word" in model
    return model.get("type") or ("BPE" if "merges" in model else "WordPiece" if is_word_piece else "another")


def _behaviour(spec: Spec) -> Any:
    """What decides the ids of a text, beside the vocabulary and the merges, in one spelling."""

    def plain(step: Any) -> Any:
        if isinstance(step, list):
            return [plain(part) for part in step]
        if not isinstance(step, dict):
            return step
        defaults = {"use_regex": True} if step.get("type") == "ByteLevel" else {}
        return {key: plain(x) for key, x in (defaults | step).items() if key != "trim_offsets"}

    options = {key: x for key, x in spec["model"].items() if x and key not in ("type", "vocab", "merges")}
    return plain([spec.get("normalizer"), spec.get("pre_tokenizer"), spec.get("added_tokens") or []]), options
