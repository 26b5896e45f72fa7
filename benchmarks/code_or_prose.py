"""ROC AUC of `code_probability` on a JSONL file with `text` and `label` (code or nl).

python benchmarks/code_or_prose.py FILE [CLASSIFIER]
"""

import json
import sys
from pathlib import Path

import numpy as np
from scipy.stats import bootstrap
from sklearn.metrics import roc_auc_score

import byheart

rows = [json.loads(line) for line in Path(sys.argv[1]).read_bytes().splitlines()]
labels = np.array([row["label"] == "code" for row in rows])
scores = byheart.code_probability([row["text"] for row in rows], classifier=sys.argv[2] if len(sys.argv) > 2 else None)
low, high = bootstrap((labels, scores), roc_auc_score, paired=True, n_resamples=1000, rng=0).confidence_interval
print(
    f"ROC AUC {roc_auc_score(labels, scores):.3f} ({low:.3f} to {high:.3f}), accuracy "
    f"{((scores >= 0.5) == labels).mean():.3f}"
)
