"""Where trees come from: a spaCy model, or the CoNLL-U files that any other parser wrote."""

import abc
import functools
import importlib.util
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from etils import epath

from pe_jax import storage
from pe_jax.data import text
from pe_jax.data.readers import conllu, corpus, records
from pe_jax.digests import sha256
from pe_jax.errors import UserError, optional, require

CONLLU = "CoNLL-U"  # the identity of every parser that is known only by its files


class Tree(NamedTuple):
    """A sentence. Its spans count only the characters that are not white space, which parsers treat as they like."""

    spans: list[tuple[int, int]]  # of its words
    heads: list[int]

    @classmethod
    def of(cls, sentence: conllu.Sentence) -> "Tree":
        before = [0, *itertools.accumulate(not character.isspace() for character in sentence.text)]
        return cls([(before[word.span[0]], before[word.span[1]]) for word in sentence.words], sentence.heads)

    @property
    def size(self) -> int:
        return max(stop for _, stop in self.spans)


class Parser(abc.ABC):
    name: str  # by which `find` gives it again, from any folder
    identity: str  # what a run records, and evaluation must match
    recipe: object  # all that its trees depend on

    @abc.abstractmethod
    def parse(self, texts: Sequence[str]) -> Iterator[list[Tree]]:
        """The sentences of each text, which together cover all of it."""


class Spacy(Parser):
    """A model's folder, which is read without importing any package that it lies in."""

    def __init__(self, name: str, folder: Path) -> None:
        meta = records.Record(text.read_json(epath.Path(folder, "meta.json")), str(folder))
        require((folder / "parser/model").is_file(), f"the spaCy model {folder} has no parser")
        version = "{}_{} {}".format(*(meta.get(key, str) for key in ("lang", "name", "version")))
        weight_files = sorted([*folder.glob("*/model"), *folder.glob("tokenizer")])
        weights = b"".join(path.read_bytes() for path in weight_files)
        self.identity = self.recipe = f"{version} ({sha256(weights, 8)})"
        self.name, self._folder = name, folder

    def parse(self, texts: Sequence[str]) -> Iterator[list[Tree]]:
        """A blank line ends a sentence. Other white space is read as one space."""
        paragraphs = [
            [" ".join(p.split()) for p in re.split(r"\n\s*\n", passage) if p.strip()] for passage in texts
        ]
        longest = max(map(len, itertools.chain(*paragraphs)), default=0)
        require(
            longest <= self._model.max_length, f"a paragraph of {longest:,} characters is too long to parse"
        )
        parsed = self._model.pipe(itertools.chain(*paragraphs), batch_size=64)
        for of_text in paragraphs:
            yield [
                _tree(sentence) for done in itertools.islice(parsed, len(of_text)) for sentence in done.sents
            ]

    @functools.cached_property
    def _model(self) -> Any:
        spacy = optional("spacy", "syntax")
        unused = ["attribute_ruler", "lemmatizer", "morphologizer", "ner", "tagger"]
        try:
            return spacy.load(self._folder, exclude=unused)
        except (OSError, ValueError) as error:
            cause = str(error).strip().splitlines()[0]
            raise UserError(f"cannot load the spaCy model {self._folder}: {cause}") from None


class Lookup(Parser):
    """Finds each text's sentences among those of some CoNLL-U files, whatever their order and their spacing."""

    identity = CONLLU

    def __init__(self, name: str, files: Sequence[epath.Path], stamps: object) -> None:
        self.name, self.recipe, self._files = name, stamps, files

    def parse(self, texts: Sequence[str]) -> Iterator[list[Tree]]:
        covers = [self._cover("".join(passage.split())) for passage in texts]
        missing = dict.fromkeys(
            " ".join(passage.split()) for passage, trees in zip(texts, covers, strict=True) if trees is None
        )
        if missing:
            storage.write(listed := epath.Path(storage.cache(), "unparsed.txt"), "\n".join(missing) + "\n")
            raise UserError(
                f"{self.name} has no parse of {len(missing):,} texts, such as {next(iter(missing))!r:.80}. "
                f"They are in {listed}, one to a line: parse them too"
            )
        return (trees or [] for trees in covers)

    def _cover(self, squeezed: str) -> list[Tree] | None:
        """Known sentences that spell the text, the longest first."""
        trees, sizes = self._known
        waiting: list[tuple[int, list[Tree]]] = [(0, [])]
        tried = set()
        while waiting:
            start, so_far = waiting.pop()
            if start == len(squeezed):
                return so_far
            if start not in tried:
                tried.add(start)
                stops = (start + size for size in sizes if start + size <= len(squeezed))
                fitting = (trees.get(squeezed[start:stop]) for stop in stops)
                waiting += [(start + tree.size, [*so_far, tree]) for tree in fitting if tree]
        return None

    @functools.cached_property
    def _known(self) -> tuple[dict[str, Tree], list[int]]:
        sentences = (sentence for path in self._files for sentence in conllu.read(path))
        trees = {"".join(sentence.text.split()): Tree.of(sentence) for sentence in sentences}
        return trees, sorted(set(map(len, trees)))


def find(name: str) -> Parser:
    """The parser that `name` stands for: an installed spaCy model, a folder with one, or CoNLL-U files."""
    if is_package(name):
        spec = importlib.util.find_spec(name)
        folders = (spec and spec.submodule_search_locations) or []
        models = [model for folder in folders for model in _models(Path(folder))]
        require(
            models, f"the parser {name} is not an installed spaCy model, a folder with one, or CoNLL-U files"
        )
        return _spacy(name, models[0])
    name = storage.absolute(name) or name
    if storage.is_local(name) and (models := _models(Path(name))):
        return _spacy(name, models[0])
    files = [path for path in corpus.files(name, "parser") if conllu.is_named(path)]
    require(files, f"the parser {name} holds neither a spaCy model nor a .conllu file")
    return _lookup(name, tuple(files), tuple(map(storage.stamp, files)))


def can_run_code(name: str | None) -> bool:
    """A spaCy model can have packages imported and files unpickled. One that the user has installed is trusted."""
    return name is not None and storage.is_local(name) and bool(_models(Path(name).expanduser()))


def is_package(name: str) -> bool:
    return name.isidentifier() and not Path(name).exists()


_spacy, _lookup = functools.cache(Spacy), functools.lru_cache(maxsize=1)(Lookup)


def _models(folder: Path) -> list[Path]:
    """A package has its model in a folder of its own."""
    return [
        config.parent for pattern in ("config.cfg", "*/config.cfg") for config in sorted(folder.glob(pattern))
    ]


def _tree(sentence: Any) -> Tree:
    edges = [0, *itertools.accumulate(map(len, sentence))]
    heads = [0 if word.head == word else word.head.i - sentence.start + 1 for word in sentence]
    return Tree(list(itertools.pairwise(edges)), heads)
