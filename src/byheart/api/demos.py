"""The demos: real runs that need nothing from the user."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Literal

import byheart
from byheart.runs.run import Run
from byheart.validation import one_of


def demo(
    tool: Literal["audit", "vision", "resmem"] = "audit", *, out: str | os.PathLike[str], device: str = "auto"
) -> Run:
    """Audit pythia-70m-deduped on Python's standard library; or, on digits, localize a pair or fit a ResMem.

    The vision demo leaves the pair in `out`/pair, and returns the run in `out`/scores. The ResMem demo leaves
    `out`/digits.resmem, and returns the run in `out`/eval.
    """
    one_of("tool", tool, ["audit", "vision", "resmem"])
    if tool == "audit":
        from byheart.lm.commands import demo as lm

        return byheart.audit(lm.MODEL, lm.standard_library(), out=out, sample=lm.SAMPLE, secrets=(), device=device)
    if tool == "resmem":
        from byheart.resmem.commands.demo import splits

        (train, validation, test), store = splits(), Path(out) / "digits.resmem"
        byheart.ResMem(device=device).fit(*train).tune(*validation).save(store)
        return byheart.resmem_eval(store, test, out=Path(out) / "eval", device=device)
    from byheart.vision.training import demo as vision

    pair = byheart.train_pair(vision.digits(), out=Path(out) / "pair", **vars(replace(vision.SETTINGS, device=device)))
    return byheart.localize(pair, out=Path(out) / "scores", device=device)
