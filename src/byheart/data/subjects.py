"""Whose record each document of a corpus is."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from byheart.data.readers.fields import listed
from byheart.data.readers.inputs import Inputs
from byheart.data.readers.subjects import ABSENT, field_paths, subject_name, take_field
from byheart.data.records import RECORD_FIELDS, same_name
from byheart.errors import InputError, field_name
from byheart.progress import Advance, ignore

NOBODY = -1

_SAMPLE_RECORDS = 64  # of each file, whose fields a message lists


@dataclass(frozen=True)
class Subjects:
    """Subjects are numbered in the order of their first records."""

    field: str
    names: pa.Array
    of_documents: NDArray[np.int32]  # each document's subject, or NOBODY
    records: NDArray[np.int64]  # of each subject; a packed row is one record of several documents
    without: int  # records of nobody

    def named(self, documents: NDArray[np.int64]) -> pa.Array:
        """The name of each document's subject, or null."""
        numbers = self.of_documents[documents]
        return self.names.take(pa.array(numbers, mask=numbers == NOBODY))


def read_subjects(inputs: Inputs, advance: Advance = ignore) -> Subjects:
    """One pass over `inputs`, which have a `subject_field`. It leaves a note on each source that lacks the field."""
    field = inputs.subject_field
    assert field is not None
    _check_field(inputs, field)
    numbers, of_documents, records, without = dict[str, int](), array("i"), array("q"), 0
    for source, record in inputs.parsed():
        name = subject_name(record.subject, inputs.sources[source].at(record.line))
        if name is None:
            number, without = NOBODY, without + 1
        else:
            number = numbers.setdefault(name, len(numbers))
            if number == len(records):
                records.append(0)
            records[number] += 1
        of_documents.extend([number] * len(record.contents))
        advance(1)
    if not numbers:
        raise InputError(f"The field {field!r} is empty in every record. Name another one with --subject-field.")
    return Subjects(field, pa.array(list(numbers), pa.string()), np.asarray(of_documents), np.asarray(records), without)


def _check_field(inputs: Inputs, field: str) -> None:
    """Before the records' shape is worked out, which a misspelt subject field could upset."""
    lacking = [
        source
        for number, source in enumerate(inputs.sources)
        if all(take_field(record.value, field)[1] is ABSENT for record in inputs.records(number))
    ]
    if len(lacking) == len(inputs.sources):
        if not (names := list(dict.fromkeys(_fields(inputs)))):
            raise no_fields(field)
        raise InputError(
            f"The corpus has no field {field!r}. Its fields are {listed(names)}. Pass one of them as --subject-field."
        )
    for source in lacking:
        source.note(f"there is no field {field_name(field)}, so the records have no subject")
    if field.strip().casefold() in RECORD_FIELDS and not same_name(inputs.reading.field, field):
        inputs.sources[0].doubt(
            f"Field {field_name(field)} names the subject, so it was not tested, and it may have been trained on. "
            "Put the subject in a field of another name."
        )


def _fields(inputs: Inputs) -> Iterable[str]:
    for number in range(len(inputs.sources)):
        for record in islice(inputs.records(number), _SAMPLE_RECORDS):
            yield from field_paths(record.value)


def no_fields(field: str) -> InputError:
    return InputError(
        f"The corpus has no field {field!r}: it is plain text or token ids, without any fields. Leave out "
        "--subject-field, or give records that say whose they are, such as JSON Lines or CSV."
    )
