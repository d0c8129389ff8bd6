"""Which split each document is in: the one that it was given, or its turn, and never one that a copy is in."""

import logging
from collections.abc import Callable

import numpy as np

from pe_jax.data import rules
from pe_jax.data.prepared.fingerprints import COPY, SEEN, Fingerprints, Mask
from pe_jax.errors import require

log = logging.getLogger(__name__)

NAMES = "train", "validation", "test"
TRAIN, VALIDATION, TEST = range(3)
NOWHERE = -1

Turn = Callable[[np.ndarray], np.ndarray]  # from the numbers of documents to their splits


def turns(numbers: np.ndarray, every: int, *, test: bool = False) -> np.ndarray:
    """Of each `every` items, the second is for validation and, with `test`, the third for the test."""
    require(
        every >= 3 or not test, f"data.hold_out_every must be 3 or more, to leave a test split, not {every}"
    )
    places = numbers % every
    return np.where(places <= (TEST if test else VALIDATION), places, TRAIN).astype(np.int8)


def taking_turns(
    fingerprints: Fingerprints, sizes: np.ndarray, turn: Turn, places: np.ndarray | None = None
) -> np.ndarray:
    """The splits of documents that take turns, or that have taken them as `places`.

    If a copy would cross the splits, only originals take turns. If training would then have a fifth of each validation
    document, only those take turns that have less than that in any others.
    """
    places = turn(np.arange(len(fingerprints))) if places is None else places
    originals = np.ones(len(fingerprints), bool)
    by_split = (places == split for split in np.unique(places))
    if any(fingerprints[members].within(fingerprints[~members]).any() for members in by_split):
        originals = fingerprints.originals(sizes)
        places = np.full_like(places, TRAIN)
        places[originals] = turn(np.arange(originals.sum()))
    is_seen = fingerprints[places == VALIDATION].within(fingerprints[originals & (places == TRAIN)], SEEN)
    if rules.version() == rules.LATEST and len(is_seen) and is_seen.all():
        distinct = np.flatnonzero(originals)[fingerprints[originals].distinct()]
        if len(distinct):
            places = np.full_like(places, TRAIN)
            places[distinct] = turn(VALIDATION + np.arange(len(distinct)))
    return places


def separated(
    fingerprints: Fingerprints,
    sizes: np.ndarray,
    splits: np.ndarray,
    ours: Mask | None = None,
    turn: Turn = np.zeros_like,
    *,
    share: float = COPY,
    whole_test: bool = False,
) -> np.ndarray:
    """The splits of documents in memory, changed so that training has less than a fifth of any that is held out.

    Args:
        fingerprints: Those of the documents.
        sizes: Their sizes.
        splits: The splits that they were given, or their turns.
        ours: The documents whose split is our choice: see `taking_turns`.
        turn: From the numbers of those documents to their splits.
        share: By version 2 of the `rules`, how much of a validation document training could have.
        whole_test: Whether a document gives way when it holds one of the test, which is otherwise left out.
    """
    splits = splits.copy()
    if rules.version() == 1:
        return splits
    if ours is not None:
        splits[ours] = taking_turns(fingerprints[ours], sizes[ours], turn, splits[ours])
    originals = fingerprints.originals(sizes)

    def below(split: int) -> Mask:
        return (splits >= TRAIN) & (splits < split)

    def among(chosen: Mask, inner: Mask) -> Mask:
        return np.isin(np.arange(len(chosen)), np.flatnonzero(chosen)[inner])

    for split in (TEST, VALIDATION):
        if not (held := splits == split).any():
            continue
        allowed = SEEN if rules.version() == rules.LATEST else {VALIDATION: share, TEST: COPY}[split]
        # A copy gives way to what is held out. A phrase may stay, if another document that stays has it too.
        copies = among(below(split), fingerprints[below(split)].within(fingerprints[held]))
        staying = fingerprints[below(split) & originals & ~copies]
        splits[among(copies, ~fingerprints[copies].within(staying))] = NOWHERE
        while whole_test and split == TEST:
            if not (holders := fingerprints[below(split)].holding(fingerprints[held], allowed)).any():
                break
            splits[among(below(split), holders)] = NOWHERE
        splits[among(held, fingerprints[held].within(fingerprints[below(split)], allowed))] = NOWHERE
    log_left_out(splits)
    return splits


def log_left_out(splits: np.ndarray) -> None:
    if count := int((splits == NOWHERE).sum()):
        log.info(
            "  %d of %d documents are left out, as they repeat some of another split.", count, len(splits)
        )


def require_both(splits: np.ndarray, name: object) -> None:
    """Raises if copies have left nothing to train on, or nothing to validate on."""
    require(
        TRAIN in splits,
        f"{name} leaves nothing for the train split: it has too few documents, "
        "once those that repeat held-out ones are left out",
    )
    require(
        VALIDATION in splits,
        f"{name} leaves nothing for the validation split: it has too few documents, or training has a fifth or more "
        "of each. Remove the text that they share, such as a licence or a template, or give other validation data",
    )
