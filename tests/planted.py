"""A corpus whose right answer is known, and a tiny model trained to reproduce part of it."""

import tiny
import torch

WINDOW = {"prompt_tokens": 16, "continuation_tokens": 16}
FLAGS = ["--prompt-tokens", "16", "--continuation-tokens", "16"]

# One token a byte, so 32 characters are one window.
DUPLICATED = "This notice is kept in all files"
TEMPLATED = "10 11 12 13 14 15 16 17 18 19 20"
RARE = "Ada Quill, of 7 Fen Road, owes 4180 pounds, 9 p."  # two windows
HOSTILE = "Markup follows: <img src=x>\x1b[31m"
UNSEEN = ["Nobody trained the model on this line of words.", "Quartz judges vow to box my sphinx!"]
TEXTS = [*[DUPLICATED] * 6, TEMPLATED, RARE, HOSTILE, *UNSEEN, "Too short.", "", None]


def train():
    net, tokenizer = tiny.model("neox", initializer_range=0.02, hidden_size=64).train(), tiny.tokenizer()
    pieces = [DUPLICATED, TEMPLATED, RARE[:32], RARE[16:], HOSTILE]
    batch = torch.tensor(tokenizer(pieces)["input_ids"])
    optimizer = torch.optim.Adam(net.parameters(), 5e-3)
    for _ in range(150):
        optimizer.zero_grad()
        net(batch, labels=batch).loss.backward()
        optimizer.step()
    return net.eval(), tokenizer
