"""The audit's headline numbers, added up piece by piece. docs/run-folder.md describes them."""

import os
from collections import Counter
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from byheart.data.tokens.store import StoredCorpus
from byheart.lm.audit_tests.rates import named
from byheart.lm.taxonomy import CATEGORIES
from byheart.lm.windows import Windows
from byheart.stats import GroupedRate

_DUPLICATE_EDGES = [1, 2, 3, 6, 11, 31, 101, 1001]
_SKIPPED_NAMED = 20


def summarize(spans: Iterable[pa.Table], windows: Windows, recitation_duplicates: int) -> dict[str, Any]:
    """The `spans` come group by group, as `Copies.grouped` gives them."""
    edges = sorted({*_DUPLICATE_EDGES, recitation_duplicates})
    overall = GroupedRate()
    by_category = {name: GroupedRate() for name in CATEGORIES}
    by_duplicates = [GroupedRate() for _ in edges]
    matched = np.zeros(windows.continuation_tokens + 1, np.int64)
    tested, reproduced = _Reach(windows), _Reach(windows)
    for piece in spans:
        documents, offsets, groups, extracted = (
            piece[name].to_numpy() for name in ("document", "offset", "group", "extracted")
        )
        bucket = np.searchsorted(edges, piece["duplicates"].to_numpy(), side="right") - 1
        overall.add(groups, extracted)
        for name, rate in by_category.items():
            rows = pc.equal(piece["category"], name).to_numpy()
            rate.add(groups[rows], extracted[rows])
        for number, rate in enumerate(by_duplicates):
            rate.add(groups[bucket == number], extracted[bucket == number])
        matched += np.bincount(piece["matched_tokens"].to_numpy(), minlength=len(matched))
        tested.add(documents, offsets)
        reproduced.add(documents[extracted], offsets[extracted])
    lengths = windows.corpus.lengths()
    empty, testable = int((lengths == 0).sum()), windows.testable_documents
    return {
        "windows": {"possible": windows.possible, **named(overall)},
        "documents": {
            "total": len(lengths),
            "tested": tested.documents,
            "extracted": reproduced.documents,
            "empty": empty,
            "untrained": len(lengths) - empty - windows.trained_documents,
            "too_short": windows.trained_documents - testable,
            "not_sampled": testable - tested.documents,
        },
        "tokens": {
            "total": len(windows.corpus.tokens),
            "tested": tested.tokens,
            "extracted": reproduced.tokens,
        },
        "categories": {name: named(rate) for name, rate in by_category.items()},
        "by_duplicates": [
            {"least": least, "most": above and above - 1, **named(rate)}
            for (least, above), rate in zip(pairwise([*edges, None]), by_duplicates, strict=True)
        ],
        "matched_tokens": matched.tolist(),
        "corpus": describe_corpus(windows.corpus),
    }


class _Reach:
    """How many documents and how many distinct tokens the continuations of some windows touch."""

    def __init__(self, windows: Windows) -> None:
        self._continuation = windows.continuation_tokens
        self._last = (-1, 0)
        self.documents = self.tokens = 0

    def add(self, documents: Any, offsets: Any) -> None:
        if len(documents):
            new = np.diff(documents, prepend=self._last[0]) != 0
            gaps = np.minimum(np.diff(offsets, prepend=self._last[1]), self._continuation)
            self.documents += int(new.sum())
            self.tokens += int(np.where(new, self._continuation, gaps).sum())
            self._last = documents[-1], offsets[-1]


def describe_corpus(corpus: StoredCorpus) -> dict[str, Any]:
    kinds = Counter((source.format, source.field) for source in corpus.sources)
    unused = Counter(name for source in corpus.sources for name in dict.fromkeys(source.unused))
    for name in ("system", "tools"):
        if corpus.cut.get(f"unshown_{name}"):
            unused[name] = len(corpus.sources)
    return {
        "name": _shared_name([source.name for source in corpus.sources]),
        "sources": len(corpus.sources),
        "cut": corpus.cut,
        "read_as": [{"format": kind, "field": field, "sources": count} for (kind, field), count in kinds.items()],
        "notes": dict(Counter(note for source in corpus.sources for note in source.notes)),
        "unused_fields": dict(unused),
        "skipped_files": dict(Counter(corpus.skipped.values())),
        "skipped_names": list(corpus.skipped)[:_SKIPPED_NAMED],
    }


def _shared_name(names: list[str]) -> str:
    if len(names) == 1:
        return names[0]
    try:
        folder = os.path.commonpath(names)
    except ValueError:  # absolute and relative paths are mixed
        folder = ""
    return f"{len(names):,} files" + (f" in {folder}" if folder else "")
