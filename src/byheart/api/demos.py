"""The demos: real runs that need nothing from the user."""

import os
from pathlib import Path
from typing import Literal

from byheart.checks import one_of
from byheart.runs.run import Run


def demo(tool: Literal["audit", "vision"] = "audit", *, out: str | os.PathLike[str], device: str = "auto") -> Run:
    """Audit pythia-70m-deduped against Python's standard library; or train a pair on digits and localize it.

    The vision demo leaves the pair in `out`/pair, and returns the run in `out`/scores.
    """
    one_of("tool", tool, ["audit", "vision"])
    if tool == "audit":
        from byheart.api.lm import audit
        from byheart.lm import demo as lm

        return audit(lm.MODEL, lm.standard_library(), out=out, sample=lm.SAMPLE, device=device)
    from byheart.api.vision import localize, train_pair
    from byheart.vision import demo as vision

    pair = train_pair(vision.digits(), out=Path(out) / "pair", **vars(vision.SETTINGS) | {"device": device})
    return localize(pair, out=Path(out) / "scores", device=device)
