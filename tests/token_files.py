"""Writers of each binary format, from its published layout. Each returns the path to give and the flags it needs."""

import gzip
import struct

import numpy as np

CODES = {"u1": 1, "<i4": 4, "<i8": 5, "<u2": 8, "<u4": 9}


def flat(documents, dtype):
    return np.array([token for each in documents for token in each], dtype).tobytes()


def index(sequences, dtype, marks):
    lengths = np.array([len(each) for each in sequences], "<i4")
    places = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    head = b"MMIDIDX\0\0" + struct.pack("<QBQ", 1, CODES[dtype], len(lengths))
    if marks is None:
        return head + lengths.tobytes() + places.tobytes()
    return head + struct.pack("<Q", len(marks)) + lengths.tobytes() + places.tobytes() + flat([marks], "<i8")


def megatron(folder, documents, dtype="<u2"):
    (folder / "data.bin").write_bytes(flat(documents, dtype))
    (folder / "data.idx").write_bytes(index(documents, dtype, range(len(documents) + 1)))
    return folder / "data.bin", {}


def sentences(folder, documents):
    """Megatron's, with two sequences a document and a mode for each."""
    halves = [half for each in documents for half in (each[:3], each[3:])]
    megatron(folder, documents, "<i4")
    (folder / "data.idx").write_bytes(index(halves, "<i4", range(0, len(halves) + 1, 2)) + bytes(len(halves)))
    return folder / "data.idx", {}


def fairseq(folder, documents):
    megatron(folder, documents, "<u4")
    (folder / "data.idx").write_bytes(index(documents, "<u4", None))
    return folder / "data", {}


def pieces(folder, documents):
    """As Pythia's: cut at any byte, even inside a token."""
    whole = megatron(folder, documents)[0]
    data = whole.read_bytes()
    whole.unlink()
    for number, part in enumerate(np.array_split(np.frombuffer(data, "u1"), 7)):
        part.tofile(folder / f"data-{number:05d}-of-00006.bin")
    return folder, {}


def datatrove(folder, documents, dtype="<u2", tokenizer="Unknown Tokenizer"):
    (folder / "00.ds").write_bytes(flat(documents, dtype))
    np.cumsum([len(each) for each in documents]).astype("<u8").tofile(folder / "00.ds.index")
    count = sum(map(len, documents))
    (folder / "00.ds.metadata").write_text(f"{tokenizer}|{np.dtype(dtype).itemsize}\n{count}\n0.0 T")
    return folder, {}


def dolma(folder, documents):
    (folder / "part-0.npy").write_bytes(flat(documents, "<u4"))
    ends = np.cumsum([len(each) for each in documents])
    rows = [f'{end - len(each)},{end},"id,{end}",a.json.gz,1\r\n' for each, end in zip(documents, ends, strict=True)]
    (folder / "part-0.csv.gz").write_bytes(gzip.compress("".join(rows).encode(), mtime=0))
    return folder, {}


def saved_dataset(folder, documents):
    import datasets

    rows = {"input_ids": [list(map(int, each)) for each in documents]}
    features = datasets.Features({"input_ids": datasets.List(datasets.Value("int32"))})
    datasets.Dataset.from_dict(rows, features).save_to_disk(folder / "set", num_shards=min(2, len(documents)))
    return folder / "set", {}


# These take each document's last token, or for llm.c its first, as the separator.


def nanogpt(folder, documents):
    (folder / "train.bin").write_bytes(flat(documents, "<u2"))
    return folder / "train.bin", {"token_bytes": 2, "separator": int(documents[0][-1])}


def npy(folder, documents):
    np.save(folder / "ids.npy", np.frombuffer(flat(documents, "<i8"), "<i8"))
    return folder / "ids.npy", {"separator": int(documents[0][-1])}


def llmc(folder, documents, kind=(20240801, 7), dtype="<u4"):
    header = struct.pack("<iii", *kind, sum(map(len, documents))).ljust(1024, b"\0")
    (folder / "train_000001.bin").write_bytes(header + flat(documents, dtype))
    return folder / "train_000001.bin", {"separator": int(documents[0][0])}


# These also take, for each document, which of its tokens count in the loss.


def labels(documents, masks):
    return [np.where(mask, ids, -100).tolist() for ids, mask in zip(documents, masks, strict=True)]


def datatrove_loss(folder, documents, masks):
    (folder / "00.ds.loss").write_bytes(flat(masks, "?"))
    return datatrove(folder, documents)


def olmo(folder, documents, masks):
    (folder / "input_ids.npy").write_bytes(flat(documents, "<u2"))
    (folder / "label_mask.npy").write_bytes(flat(masks, "?"))
    return folder, {"separator": int(documents[0][-1])}


def open_instruct(folder, documents, masks):
    dolma(folder, documents)
    for suffix in (".npy", ".csv.gz"):
        (folder / f"part-0{suffix}").rename(folder / f"token_ids_part_0000{suffix}")
    (folder / "labels_mask_part_0000.npy").write_bytes(flat(masks, "?"))
    (folder / "dataset_statistics.json").write_text("{}")
    return folder, {}


def neox_chats(folder, documents, masks, names=("x_conversation_document", "x_conversation_label_document")):
    for name, rows in zip(names, (documents, labels(documents, masks)), strict=True):
        (folder / f"{name}.bin").write_bytes(flat(rows, "<i4"))
        (folder / f"{name}.idx").write_bytes(index(rows, "<i4", range(len(rows) + 1)))
    return folder, {}


def neox_prefix(folder, documents, masks):
    neox_chats(folder, documents, masks, ("x_text_document", "x_label_document"))
    return folder / "x_text_document", {}


def npy_labels(folder, documents, masks):
    np.save(folder / "input_ids.npy", np.concatenate(documents))
    np.save(folder / "labels.npy", np.concatenate(labels(documents, masks)))
    return folder / "input_ids.npy", {"separator": int(documents[0][-1])}


MASKED = [datatrove_loss, olmo, open_instruct, neox_chats, neox_prefix, npy_labels]
INDEXED = [megatron, sentences, fairseq, pieces, datatrove, dolma, saved_dataset]
ALL = [*INDEXED, nanogpt, npy, llmc]
