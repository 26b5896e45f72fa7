"""`localize`, from checked encoders and images to a finished run folder."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from byheart import progress
from byheart.data.images.dataset import check_enough
from byheart.runs.executors import Executor
from byheart.runs.folder import Work, redact
from byheart.runs.run import Run
from byheart.runs.tables import finish
from byheart.vision import tables
from byheart.vision.inputs import Setup
from byheart.vision.jobs import Scored, ScoringJob
from byheart.vision.layermem import ALL, Alignments, describe_layer

_GALLERY_IMAGES, _GALLERY_UNITS = 16, 8
_TITLES = {"images": "images", "heldout": "held-out", "independent": "independent", "shared": "shared"}


def run_localize(setup: Setup, out: Path, executor: Executor, redacting: bool = False) -> Run | None:
    """An array task returns None. Embedding the held-out images depends on all shares, so it is left to the merge."""
    jobs = {name: ScoringJob(name, setup.subjects, images, setup.settings) for name, images in setup.sets.items()}
    with executor.working(out):
        with executor.alone(out):
            executor.begin(
                out, Work("vision localize", setup.settings.result_affecting(), setup.fingerprints, setup.names())
            )
            if redacting:
                redact(out)
        if executor.stops_at_share(((f"Scoring {_TITLES[name]}", job) for name, job in jobs.items()), out):
            return None
        scored = {}
        for name, images in setup.sets.items():
            scored[name] = Scored(executor.run(jobs[name], out, f"Scoring {_TITLES[name]}"))
            check_enough(len(scored[name]), images)
        public = None
        if setup.public and _share_classes(scored["images"], scored["heldout"]):
            job = ScoringJob("public", setup.subjects, setup.public, setup.settings, embed_only=True)
            public = Scored(executor.run(job, out, "Embedding held-out"))
        with progress.step("Writing the tables"):
            finish(out, *_results(setup, scored, public))
    return Run.open(out)


def localize_here(setup: Setup, out: Path) -> Run:
    run_localize(setup, out, Executor())
    return Run.open(out)


def _share_classes(members: Scored, heldout: Scored) -> bool:
    return len(heldout.classes) > 1 and bool(set(members.classes) & set(heldout.classes))


def _results(setup: Setup, scored: dict[str, Scored], public: Scored | None) -> tuple[dict[str, Any], dict[str, Any]]:
    subject, summary = setup.subjects[0], _describe(setup, scored)
    made = tables.unit_tables(scored, subject.hook_points, setup.settings)
    shown: list[int] = []
    if len(setup.subjects) > 1:
        aligned = {name: Alignments(each.array("alignment")) for name, each in scored.items()}
        layers, members = tables.layer_rows(aligned, subject.hook_points), aligned["images"]
        made |= tables.image_tables(aligned, scored, subject.hook_points)
        summary["output"] = describe_layer(aligned, -1) | {"sslmem": float(members.sslmem[ALL].mean())}
        summary["constant_output"] = not (members.own[ALL, :, -1].any() and members.reference[ALL, :, -1].any())
        summary["extreme_images"] = len(members.most)
        order = scored["images"].ids[np.argsort(-members.sslmem[ALL], kind="stable")].tolist()
        count = min(_GALLERY_IMAGES, len(order) // 2)
        summary["gallery"] |= {"most": order[:count], "least": order[::-1][:count]}
        shown += order[:count] + order[-count:]
        if public:
            summary["dejavu"], made["dejavu"], agreement = tables.deja_vu(
                scored, public, members.layermem, subject.width, setup.settings.seed
            )
            layers = [row | {"dejavu_correlation": each} for row, each in zip(layers, agreement, strict=True)]
        made["layers"] = tables.table_of(layers)
    best = _worth_showing(made["units"]).sort_by([("unitmem", "descending")])
    summary["gallery"]["units"] = best[:_GALLERY_UNITS].select(["layer", "unit", "unitmem", "top_images"]).to_pylist()
    shown += [image for unit in summary["gallery"]["units"] for image in unit["top_images"]]
    made["thumbnails"] = tables.thumbnails(setup.sets["images"], sorted(set(shown)))
    made["sources"] = pa.concat_tables(
        each.about.add_column(0, "set", pa.repeat(name, len(each.about))) for name, each in scored.items()
    )
    summary["unitmem"] = float(made["units"]["unitmem"].to_numpy().mean())
    summary |= {"units": len(made["units"]), "dead_units": int(made["units"]["dead"].to_numpy().sum())}
    return summary, made


def _worth_showing(units: pa.Table) -> pa.Table:
    """A unit that once barely passed zero scores 1, so those far weaker than their layer's typical one are left out."""
    tops, layers = units["top_activation"].to_numpy(), pc.dictionary_encode(units["layer"].combine_chunks()).indices
    typical = np.array([np.median(tops[layers.to_numpy() == each]) for each in range(pc.max(layers).as_py() + 1)])
    return units.filter((tops >= typical[layers] / 4) & ~units["dead"].to_numpy())


def _describe(setup: Setup, scored: dict[str, Scored]) -> dict[str, Any]:
    subject, sets = setup.subjects[0], {}
    for name, each in scored.items():
        images = setup.sets[name]
        sets[name] = {
            "name": images.name,
            "total": images.total,
            "scored": len(each),
            "corrupt": len(each.about) - len(each),
            "other_files": images.other_files,
            "classes": each.classes,
            "also_seen": setup.dropped if name == "heldout" else None,
            "dropped": setup.dropped if name == "heldout" else 0,
        }
    names, intake = setup.names(), subject.encoder.intake
    return {
        "encoder": names["encoder"],
        "reference": names.get("reference"),
        "sets": sets,
        "random_split": setup.random_split,
        "shape": subject.shape,
        "mean": intake.mean,
        "std": intake.std,
        "layers": len(subject.hook_points),
        "output_width": subject.width,
        "gallery": {},
    }
