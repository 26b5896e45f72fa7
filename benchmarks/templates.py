"""How well `detect_template` finds any template, beside the paper's detector.

    python benchmarks/templates.py TEMPLATES.jsonl

Each row has `text`, its label `template`, and `authors_detector`.
"""

import json
import sys

import numpy as np

import byheart

with open(sys.argv[1], encoding="utf-8") as file:
    rows = [json.loads(line) for line in file]
truth = np.array([bool(row["template"]) for row in rows])
detectors = {
    "byheart": np.array([bool(byheart.detect_template(row["text"])) for row in rows]),
    "the paper": np.array([bool(row["authors_detector"]) for row in rows]),
}
for name, found in detectors.items():
    for part, chosen in {"all": slice(None), "even": slice(0, None, 2), "odd": slice(1, None, 2)}.items():
        right, said, real = (found & truth)[chosen].sum(), found[chosen].sum(), truth[chosen].sum()
        scores = f"precision {right / said:.3f}, recall {right / real:.3f}, F1 {2 * right / (said + real):.3f}"
        print(f"{name}, {part} rows: {scores}")
