"""Gives each word's first subword the word's hexatags."""

import collections
import itertools
import logging
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

from pe_jax.data import per_token, syntax
from pe_jax.data.prepared import cache
from pe_jax.data.prepared.dataset import Dataset
from pe_jax.data.prepared.writer import Writer
from pe_jax.data.readers import corpus
from pe_jax.data.readers.parsers import CONLLU, Parser, Tree
from pe_jax.data.tokenizers import Tokenizer, Tokens
from pe_jax.errors import UserError, require

log = logging.getLogger(__name__)

# As parsed, and two controls: each sentence's tags in a random order, and one tag for every word.
FORMS = "parsed", "shuffled", "constant"

Tags = Int[np.ndarray, "length"]

COLUMN = {"tags": "u1"}

_BLOCK = 1 << 22  # tokens that are shuffled at once


class Tagger:
    """`counts` has the sentences that it has seen, those that it lifted, and the words that got no subword."""

    def __init__(self, tokenizer: Tokenizer, parser: Parser | None, form: str = "parsed") -> None:
        self.tokenizer, self.parser, self.form = tokenizer, parser, form
        self.counts = collections.Counter(sentences=0, lifted=0, words=0, untagged=0)
        self._known: dict[str, Tokens] = {}

    def tags(self, texts: Sequence[str], encoded: Sequence[Tokens]) -> list[Tags]:
        """The tag of each token of each text."""
        raw = [text for text in texts if not isinstance(text, corpus.Parsed)]
        if raw and self.parser is None:
            raise UserError(
                f"the text {raw[0]!r:.60} has no parse. Where trees come in {CONLLU}, name files that have this "
                "one's too: with --parser to evaluate, or data.parser to train"
            )
        parsed = self.parser.parse(raw) if self.parser else iter([])
        trees = ([Tree.of(x.sentence)] if isinstance(x, corpus.Parsed) else next(parsed) for x in texts)
        return list(map(self.aligned, texts, encoded, trees))

    def describe(self, writer: Writer) -> None:
        """Notes in a prepared set which parser made its tags, and what became of them."""
        name, identity = (self.parser.name, self.parser.identity) if self.parser else (None, CONLLU)
        writer.notes["syntax"] = {"parser": name, "identity": identity, "tags": "parsed", **self.counts}
        message = (
            "  Of {sentences:,} trees, {lifted:,} were not projective and are lifted. "
            "Of {words:,} words, {untagged:,} have no token of their own, and so no tags."
        )
        log.info(message.format(**self.counts))

    def encode_batch(self, texts: Sequence[str]) -> list[Tokens]:
        """The tagged tokens of each text. It remembers them, for the next model that is asked the same."""
        if new := [text for text in dict.fromkeys(texts) if text not in self._known]:
            encoded = self.tokenizer.encode_batch(new)
            for text, tokens, tags in zip(new, encoded, self.tags(new, encoded), strict=True):
                self._known[text] = per_token.join(tokens, tags=in_form(self.form, tokens, tags))
        return [self._known[text] for text in texts]

    def aligned(self, text: str, tokens: Tokens, trees: Sequence[Tree]) -> Tags:
        """A token that words share, as `.)` may be, has the first one's tags, or those of a sentence's last."""
        places = [place for place, character in enumerate(text) if not character.isspace()]
        start = 0
        spans: list[tuple[int, int]] = []
        codes: list[int] = []
        for tree in trees:
            try:
                heads = syntax.lift(tree.heads)
            except UserError as error:
                raise UserError(f"in the sentence {text[places[start] :][:60]!r}, {error}") from None
            self.counts.update(sentences=1, lifted=int(heads != tree.heads), words=len(heads))
            spans += [(places[start + first], places[start + stop - 1] + 1) for first, stop in tree.spans]
            codes += syntax.codes(heads)
            start += tree.size
        tags, free = np.zeros(len(tokens), np.uint8), 0
        for code, subwords in zip(codes, self.tokenizer.spans(text, tokens, spans), strict=True):
            if (first := max(subwords.start, free)) < min(subwords.stop, len(tokens)):
                tags[first], free = code, first + 1
            else:
                self.counts["untagged"] += 1
                if free and _ends_sentence(code):
                    tags[free - 1] = code
        return tags


def control(parsed: Dataset, form: str, folder: str | None) -> Dataset:
    """A prepared set with its tags in this form. It is made from the one that was parsed, and cached in `folder`."""
    about = parsed.syntax
    if form == (about["tags"] if about else "parsed"):
        return parsed
    if about is None:
        raise UserError(f"data.tags={form} needs parsed text: set data.parser, or give CoNLL-U")
    require(
        about["tags"] == "parsed", f"{parsed.folder} has {about['tags']} tags, and this needs {form} ones"
    )

    def write(writer: Writer, _: Tokenizer) -> None:
        for name, split in parsed.splits.items():
            for start, stop in itertools.pairwise(split.offsets.tolist()):
                writer.start_record(name)
                for first in range(start, stop, _BLOCK):
                    block = {key: x[first : min(first + _BLOCK, stop)] for key, x in split.columns.items()}
                    writer.extend_record(
                        name, **block | {"tags": in_form(form, block["tokens"], block["tags"])}
                    )
        writer.notes["syntax"] = about | {"tags": form}
        writer.notes |= {"separated": parsed.is_separated, "rules": parsed.rules}
        for name, split in parsed.splits.items():
            if known := split.fingerprints():
                writer.fingerprints[name] = known

    columns = {name: dtype for name, dtype in parsed.manifest["columns"].items() if name != "tokens"}
    recipe, origin = (parsed.hash, about, form, parsed.manifest.get("separated")), parsed.origin
    return cache.get(folder, f"{form} tags", [], recipe, lambda: parsed.tokenizer, write, origin, **columns)


def in_form(form: str, tokens: Tokens, tags: Tags) -> Tags:
    """The tags, or one of their controls. The same tokens have a tag, and the tokens seed the shuffle."""
    if form != "shuffled":
        return tags if form == "parsed" else np.minimum(tags, 1)
    words = tags[tags > 0]
    sentences = np.cumsum(ends := _ends_sentence(words)) - ends
    sort_keys = np.random.default_rng(zlib.crc32(tokens.astype("<i4").tobytes())).random(len(words))
    shuffled = np.array(tags)
    shuffled[tags > 0] = words[np.lexsort([sort_keys, sentences])]
    return shuffled


def _ends_sentence(tags: Any) -> Any:
    return tags % len(syntax.NON_TERMINAL) == 0
