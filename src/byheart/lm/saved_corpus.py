"""The corpus of a finished audit, checked against the files that it came from."""

import logging
import os
from pathlib import Path

from byheart.data.assembling import known_fingerprint
from byheart.data.corpus import inputs_of
from byheart.data.records import Reading
from byheart.data.store import StoredCorpus
from byheart.errors import RunMismatchError
from byheart.runs.run import Run

_log = logging.getLogger(__name__)


def audited_corpus(run: Run) -> StoredCorpus:
    """The run's own copy. Where the files that it came from are still there, they must be as they were."""
    corpus = StoredCorpus(run.path / "corpus")
    files = run.manifest["inputs"]["origins"]["corpus"]
    if files and not all(map(os.path.isfile, files)):
        _log.info("The corpus files have moved, so they cannot be checked. The run's own copy is used.")
    elif files:
        reading = Reading(**{name: corpus.key.get(name) for name in Reading.__dataclass_fields__})
        inputs = inputs_of(list(map(Path, files)), reading)
        if (known_fingerprint(corpus.folder, inputs) or inputs.fingerprint()) != run.manifest["fingerprints"]["corpus"]:
            raise RunMismatchError(
                f"The corpus ({run.summary['corpus']['name']}) changed since the audit in {run.path}. "
                "Put the original back, or audit the new one into another --out."
            )
    return corpus
