"""Audit a live model against a list of texts, and read the result.

python examples/audit.py OUT
"""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer

import byheart

NAME = "EleutherAI/pythia-70m-deduped"

texts = [
    ", ".join(f"row {number}" for number in range(1, 60)),
    "The harbour master wrote to the council in spring about the state of the north wall. " * 2
    + "Nobody answered, so she rowed out herself, measured each crack, and sent them the bill for her oars. "
    + "By autumn the wall was mended and the oars were paid for, though not in that order.",
]
model, tokenizer = AutoModelForCausalLM.from_pretrained(NAME), AutoTokenizer.from_pretrained(NAME)
run = byheart.audit(model, texts, tokenizer=tokenizer, out=sys.argv[1])

windows = run.summary["windows"]
print(f"{windows['extracted']} of {windows['tested']} windows, {windows['low']:.0%} to {windows['high']:.0%}")
for passage in run.table("passages").to_pylist():
    print(passage["category"], repr(passage["text"][:60]))
