"""`localize`, from encoders and images to a finished run folder. Cheap checks come before slow work."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from byheart import progress
from byheart.data.images import Images, check_enough, open_images
from byheart.errors import InputError
from byheart.runs.folder import Work, begin, locked
from byheart.runs.run import Run
from byheart.runs.shards import run_job
from byheart.runs.tables import finish
from byheart.stats import draw
from byheart.vision import tables
from byheart.vision.layermem import Alignments, describe_layer
from byheart.vision.pair import Pair
from byheart.vision.scoring import Scored, ScoringJob
from byheart.vision.settings import ScoreSettings
from byheart.vision.subject import Subject
from byheart.vision.views import views_of

_PUBLIC_IMAGES = 5000  # the most held-out images that Deja Vu searches
_GALLERY_IMAGES, _GALLERY_UNITS = 16, 8
_TITLES = {"images": "images", "heldout": "held-out", "independent": "independent", "shared": "shared"}


@dataclass
class Setup:
    """Encoders and sets of images, checked and ready to score."""

    subjects: list[Subject]
    sets: dict[str, Images]  # "images", and the controls, which are no larger
    public: Images | None
    settings: ScoreSettings

    def fingerprints(self) -> dict[str, str | None]:
        encoders = dict(zip(["encoder", "reference"], self.subjects, strict=False))
        found: dict[str, str | None] = dict.fromkeys(["encoder", "reference", *_TITLES, "public", "augmentation"])
        found |= {name: subject.encoder.fingerprint() for name, subject in encoders.items()}
        with progress.step("Reading the images"):
            found |= {name: images.fingerprint() for name, images in self.sets.items()}
            found["public"] = self.public.fingerprint() if self.public else None
        if callable(self.settings.augment):
            found["augmentation"] = hashlib.sha256(_probe_views(self).numpy().round(4).tobytes()).hexdigest()
        return found

    def names(self) -> dict[str, str]:
        names = dict(zip(["encoder", "reference"], (each.encoder.name for each in self.subjects), strict=False))
        return names | {name: images.name for name, images in self.sets.items()}


def sampled(images: Images, count: int | None, seed: int) -> Images:
    return images if count is None or count >= len(images) else images.take(draw(len(images), count, seed))


def prepare(
    encoder: Any, images: Any, reference: Any, heldout: Any, labels: Any, settings: ScoreSettings, out: Path
) -> Setup:
    given = {"images": (images, labels), "heldout": (heldout, None)}
    sets = {name: open_images(*each, exclude=out) for name, each in given.items() if each[0] is not None}
    if pair := Pair.at(encoder):
        encoder, reference = pair.encoder, pair.reference if reference is None else reference
        if images is None:
            roles = {"images": "candidate", "heldout": "extra", "independent": "independent", "shared": "shared"}
            sets = {name: pair.images(role) for name, role in roles.items() if pair.counts[role] > 1} | sets
    if "images" not in sets:
        raise InputError("No images were given. Name them after the encoder; only a pair brings its own.")
    public = sampled(sets["heldout"], _PUBLIC_IMAGES, settings.seed) if "heldout" in sets else None
    count = min(settings.sample or len(sets["images"]), len(sets["images"]))
    sets = {name: sampled(each, count, settings.seed) for name, each in sets.items()}
    shape, *_ = [each.usual_shape() for each in sets.values()]
    with progress.step("Loading the encoder"):
        subjects = [Subject(each, shape, settings) for each in (encoder, reference) if each is not None]
    settings = replace(settings, augment=settings.augment or subjects[0].encoder.intake.augment or "simclr")  # type: ignore[arg-type]
    setup = Setup(subjects, sets, public if reference is not None else None, settings)
    if callable(settings.augment) and not torch.equal(_probe_views(setup), _probe_views(setup)):
        raise InputError("The augmentation ignores the seed. Let it draw from torch, numpy.random or random.")
    if reference is not None:
        subjects[0].check_matches(subjects[1], "reference")
        if settings.views < 2 or not (_probe_views(setup) - _probe_views(setup)[0]).any():
            raise InputError(
                "LayerMem compares different views of an image, so it needs augmentation. Pass a random "
                "--augment and --views 2 or more, or leave out --reference."
            )
    return setup


def _probe_views(setup: Setup) -> torch.Tensor:
    shape = setup.subjects[0].shape
    noise = torch.rand(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    return views_of([noise], [0], setup.settings.augment, 32, setup.settings.seed, shape)


def run_localize(setup: Setup, out: Path) -> Run:
    work = Work("vision localize", setup.settings.deciding(), setup.fingerprints(), setup.names())
    with locked(out):
        begin(out, work)
        scored = {}
        for name, images in setup.sets.items():
            job = ScoringJob(name, setup.subjects, images, setup.settings)
            scored[name] = Scored(run_job(job, out, f"Scoring {_TITLES[name]}"))
            check_enough(len(scored[name]), images)
        public = None
        if setup.public and scored["images"].labelled.any() and len(set(scored["heldout"].labels) - {None}) > 1:
            job = ScoringJob("public", setup.subjects, setup.public, setup.settings, embed_only=True)
            public = Scored(run_job(job, out, "Embedding held-out"))
        with progress.step("Writing the tables"):
            finish(out, *_results(setup, scored, public))
    return Run.open(out)


def _results(setup: Setup, scored: dict[str, Scored], public: Scored | None) -> tuple[dict[str, Any], dict[str, Any]]:
    subject, summary = setup.subjects[0], _describe(setup, scored)
    made = tables.unit_tables(scored, subject.taps, setup.settings)
    shown: list[int] = []
    if len(setup.subjects) > 1:
        aligned = {name: Alignments(each.array("alignment")) for name, each in scored.items()}
        layers, members = tables.layer_rows(aligned, subject.taps), aligned["images"]
        made |= tables.image_tables(aligned, scored, subject.taps)
        summary["output"] = describe_layer(aligned, -1) | {"sslmem": float(members.sslmem[0].mean())}
        summary["extreme_images"] = len(members.most)
        order = scored["images"].ids[np.argsort(-members.sslmem[0], kind="stable")].tolist()
        count = min(_GALLERY_IMAGES, len(order) // 2)
        summary["gallery"] |= {"most": order[:count], "least": order[::-1][:count]}
        shown += order[:count] + order[-count:]
        if public:
            with torch.no_grad():
                widths = [
                    each.embed(torch.zeros(2, *each.shape, dtype=torch.float32)).shape[1] for each in setup.subjects
                ]
            summary["dejavu"], made["dejavu"], agreement = tables.deja_vu(
                scored, public, members.layermem, widths, setup.settings.seed
            )
            layers = [row | {"dejavu_correlation": each} for row, each in zip(layers, agreement, strict=True)]
        made["layers"] = tables.table_of(layers)
    best = made["units"].filter(~made["units"]["dead"].to_numpy()).sort_by([("unitmem", "descending")])
    summary["gallery"]["units"] = best[:_GALLERY_UNITS].select(["layer", "unit", "unitmem", "top_images"]).to_pylist()
    shown += [image for unit in summary["gallery"]["units"] for image in unit["top_images"]]
    made["thumbnails"] = tables.thumbnails(setup.sets["images"], sorted(set(shown)))
    made["sources"] = pa.concat_tables(
        each.about.drop_columns("digest").add_column(0, "set", pa.repeat(name, len(each.about)))
        for name, each in scored.items()
    )
    summary["unitmem"] = float(made["units"]["unitmem"].to_numpy().mean())
    summary |= {"units": len(made["units"]), "dead_units": int(made["units"]["dead"].to_numpy().sum())}
    return summary, made


def _describe(setup: Setup, scored: dict[str, Scored]) -> dict[str, Any]:
    members, sets = set(scored["images"].digests), {}
    for name, each in scored.items():
        images = setup.sets[name]
        sets[name] = {
            "name": images.name,
            "total": images.total,
            "scored": len(each),
            "corrupt": len(each.about) - len(each),
            "other_files": images.other_files,
            "classes": len(set(each.labels) - {None}),
            "also_in_images": sum(digest in members for digest in each.digests) if name != "images" else None,
        }
    names, intake = setup.names(), setup.subjects[0].encoder.intake
    about = {"encoder": names["encoder"], "reference": names.get("reference"), "sets": sets, "gallery": {}}
    about |= {"shape": setup.subjects[0].shape, "mean": intake.mean, "std": intake.std}  # type: ignore[dict-item]
    return about | {"layers": len(setup.subjects[0].taps)}
