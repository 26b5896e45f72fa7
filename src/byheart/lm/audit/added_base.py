"""Letting a base model join an audit that release 0.1 made without one."""

import json
from pathlib import Path

from byheart.files import publish_json
from byheart.runs.run import MANIFEST


def admit_base(folder: Path, fingerprints: dict[str, str | None]) -> None:
    """Note it in the manifest, if nothing else changed. No result is mixed, since all the tests are done again."""
    stored = json.loads((folder / MANIFEST).read_bytes())
    before = stored["fingerprints"]
    changed = [name for name in before if before[name] != fingerprints.get(name)]
    if stored["format_version"] == 1 and changed == ["base_model"] and before["base_model"] is None:
        before["base_model"] = fingerprints["base_model"]
        publish_json(folder / MANIFEST, stored)
