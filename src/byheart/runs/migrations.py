"""What earlier releases stored, in today's form. Only the copy in memory changes."""

from typing import Any

from byheart.runs.findings import outcome_of


def audit_summary(stored: dict[str, Any]) -> dict[str, Any]:
    """The first release stored no outcome. Two of its warnings are doubts, and its control kept trained records."""
    if "outcome" in stored:
        return stored
    doubts = []
    if stored["dated_template"]:
        doubts.append(
            "The chat template can write today's date, and another date than in training hides findings. "
            "Audit again into another --out."
        )
    if unshown := stored["corpus"]["cut"].get("unshown"):
        doubts.append(
            f"The template left a message or a call of a tool out of {unshown:,} of the records. If the trainer's "
            "did not, pass that as --chat-template."
        )
    summary = stored | {"doubts": doubts}
    if stored["heldout"]:
        summary["heldout"] = stored["heldout"] | {"copies_kept": True}
    return {"outcome": outcome_of(summary)} | summary
