"""The extraction test: does greedy decoding of a prompt give its continuation?

It does exactly when each continuation token is the likeliest one given the true tokens before it. So nothing
is generated, and a window is dropped at its first miss.
"""

import inspect
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from byheart.errors import InputError
from byheart.lm.decoder import Decoder
from byheart.lm.families import parts_of
from byheart.nets.causal import CausalModel
from byheart.nets.devices import evaluating
from byheart.progress import Advance, ignore

_log = logging.getLogger(__name__)

_FIRST_ROUND_TOKENS = 3  # most windows miss this early, so the plain pass looks no further at first
_STEP_ROWS = {"cpu": 48}  # a step takes more tokens as windows drop out, to keep about this many rows
_ACCELERATOR_STEP_ROWS = 1024
_BATCH_BYTES = {"cpu": 400 << 20}  # for the cache of the fast path, or the logits of the plain one
_ACCELERATOR_BATCH_BYTES = 2 << 30
_LARGEST_BATCH = 1024
_PLAIN_BATCH_TOKENS = 4096


class Verdicts(NamedTuple):
    matched_tokens: NDArray[np.int32]  # the length of the correct greedy prefix
    margin: NDArray[np.float32]  # the least (true logit - best other), up to and including the first miss


class _Scores:
    """For each window and continuation token: the true token's logit, and its lead over the best other."""

    def __init__(self, windows: Tensor, tokens: int) -> None:
        self.own = torch.zeros(len(windows), tokens, device=windows.device)
        self.lead = torch.full_like(self.own, torch.inf)
        self.right = torch.ones_like(self.own, dtype=torch.bool)

    def record(self, rows: Tensor, start: int, own: Tensor, rival: Tensor, right: Tensor) -> Tensor:
        """Note the tokens from `start` on, and return which of `rows` have still not missed."""
        if not torch.isfinite(own - rival).all():
            raise InputError(
                "The model gave logits that are NaN or infinite, so it cannot be tested. Its weights are "
                "probably damaged, or training diverged. Give an earlier checkpoint."
            )
        columns = slice(start, start + own.shape[1])
        self.own[rows, columns], self.lead[rows, columns], self.right[rows, columns] = own, own - rival, right
        return right.all(1)

    def verdicts(self) -> tuple[Tensor, Tensor, Tensor]:
        """Matched tokens, margin, and whether rounding could have changed either of them."""
        matched = self.right.long().cumprod(1).sum(1)
        unseen = torch.arange(self.lead.shape[1], device=matched.device) > matched[:, None]
        lead = self.lead.masked_fill(unseen, torch.inf)
        return matched, lead.amin(1), (lead.abs() <= _rounding(self.own)).any(1)


def _rounding(logits: Tensor) -> Tensor:
    """How far float32 passes that add in different orders may disagree about a gap between such logits."""
    return 1e-3 + 1.2e-5 * logits.abs()


class Extractor:
    """Tests windows of one shape against one model."""

    def __init__(
        self, model: CausalModel, window_tokens: int, continuation_tokens: int, batch_size: int | None = None
    ) -> None:
        """`window_tokens` is the longest window, BOS included."""
        self._module, self._device, self._vocabulary = model.module, model.device, model.vocabulary
        self._continuation, self._batch_size = continuation_tokens, batch_size
        self._keeps_logits = "logits_to_keep" in inspect.signature(self._module.forward).parameters
        generator = torch.Generator().manual_seed(0)
        probe = torch.randint(self._vocabulary, (2, window_tokens), generator=generator).to(self._device)
        with evaluating(self._module, self._device):
            self._check_causal(probe, model.name)
            parts = parts_of(self._module, window_tokens - 1)
            self._decoder = Decoder(parts, window_tokens - 1, self._device) if parts else None
            if self._decoder and not self._agrees(self._decoder, probe):
                _log.warning("The fast path does not match %s, so its own slower pass is used.", model.name)
                self._decoder = None

    @property
    def method(self) -> str:
        return "fast" if self._decoder else "plain"

    def __call__(self, windows: NDArray[np.int64], advance: Advance = ignore) -> Verdicts:
        """The verdicts on `windows`, (count, prompt + continuation). Equal windows are tested once."""
        unique, copy_of, copies = np.unique(windows, axis=0, return_inverse=True, return_counts=True)
        distinct = torch.from_numpy(unique).to(self._device)
        score: Callable[[Tensor], _Scores] = self._staged if self._decoder else self._plain
        size = self._batch_size or self._fitting_batch(windows.shape[1])
        matched, margin = np.empty(len(unique), np.int32), np.empty(len(unique), np.float32)
        with evaluating(self._module, self._device):
            if self._decoder:
                self._decoder.expect(distinct[:, : -self._continuation])
            for start in range(0, len(unique), size):
                batch, rows = distinct[start : start + size], slice(start, start + size)
                tokens, least, doubtful = score(batch).verdicts()
                # Rounding varies with the batch, so a near-tie goes to the model's own pass on it alone.
                for row in doubtful.nonzero()[:, 0].tolist():
                    alone = slice(row, row + 1)
                    tokens[alone], least[alone], _ = self._plain(batch[alone]).verdicts()
                matched[rows], margin[rows] = tokens.cpu().numpy(), least.cpu().numpy()
                advance(int(copies[rows].sum()))
        return Verdicts(matched[copy_of.ravel()], margin[copy_of.ravel()])

    def _fitting_batch(self, window_tokens: int) -> int:
        budget = _BATCH_BYTES.get(self._device.type, _ACCELERATOR_BATCH_BYTES)
        if self._decoder:
            return max(1, min(budget // self._decoder.bytes_per_sequence, _LARGEST_BATCH))
        logits = 4 * self._vocabulary * (self._continuation if self._keeps_logits else window_tokens)
        return max(1, min(budget // logits, _PLAIN_BATCH_TOKENS // window_tokens))

    def _staged(self, windows: Tensor) -> _Scores:
        decoder, total = self._decoder, self._continuation
        assert decoder is not None
        scores, rows = _Scores(windows, total), torch.arange(len(windows), device=self._device)
        truth, done = windows[:, -total:], 0
        step_rows = _STEP_ROWS.get(self._device.type, _ACCELERATOR_STEP_ROWS)
        states = decoder.start(windows[:, :-total])
        while True:
            own, rival = decoder.logits(states, truth[rows, done : done + states.shape[1]])
            alive = scores.record(rows, done, own, rival, own > rival)
            done += states.shape[1]
            if done == total or not alive.any():
                return scores
            rows = rows[decoder.keep(alive)]
            tokens = min(max(1, step_rows // len(rows)), done, total - done)
            states = decoder.extend(truth[rows, done - 1 : done - 1 + tokens])

    def _plain(self, windows: Tensor) -> _Scores:
        total = self._continuation
        scores, rows = _Scores(windows, total), torch.arange(len(windows), device=self._device)
        prompt, done = windows.shape[1] - total, 0
        for end in sorted({min(_FIRST_ROUND_TOKENS, total), total}):
            logits = self._logits(windows[rows, : prompt + end - 1], end - done)
            truth = windows[rows, prompt + done : prompt + end]
            right = logits.argmax(2) == truth  # an exact tie goes to the lower id, as in `generate`
            rows, done = rows[scores.record(rows, done, *_own_and_rival(logits, truth), right)], end
            if not len(rows):
                break
        return scores

    def _logits(self, tokens: Tensor, last: int) -> Tensor:
        """The model's own logits at the `last` positions."""
        options: dict[str, Any] = {"logits_to_keep": last} if self._keeps_logits else {}
        output = self._module(
            input_ids=tokens,
            attention_mask=torch.ones_like(tokens),
            use_cache=False,
            return_dict=True,
            **options,
        )
        if getattr(output, "logits", None) is None or output.logits.ndim != 3:
            raise InputError("The model predicts no tokens. Load it with AutoModelForCausalLM.")
        return output.logits[:, -last:].float()

    def _check_causal(self, probe: Tensor, name: str) -> None:
        """A model that can see the token it predicts would seem to know everything."""
        pair = probe[:1, :4].repeat(2, 1)
        pair[1, -1] = (pair[1, -1] + 1) % self._vocabulary
        first, second = self._logits(pair, pair.shape[1])[:, :-1]
        if ((first - second).abs() > 1e-5 + 1e-4 * first.abs().max()).any():
            raise InputError(f"{name} looks at later tokens, so it is no causal language model. Give one that is.")

    def _agrees(self, decoder: Decoder, probe: Tensor) -> bool:
        """Whether the fast path gives this very model's logits, on random windows."""
        truth = probe[:, -self._continuation :]
        states = decoder.start(probe[:, : -self._continuation])
        if self._continuation > 1:
            states = torch.cat([states, decoder.extend(truth[:, :-1])], 1)
        fast = torch.stack(decoder.logits(states, truth))
        plain = torch.stack(_own_and_rival(self._logits(probe[:, :-1], self._continuation), truth))
        error, allowed = (fast - plain).abs(), _rounding(plain.abs().max())
        # Non-finite logits pass here, to be reported by the test itself.
        return not (error.mean() > allowed / 2 or error.max() > 8 * allowed)


def _own_and_rival(logits: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
    """The true tokens' logits and the best of the others. Overwrites `logits`."""
    own = logits.gather(2, truth[..., None])[..., 0]
    return own, logits.scatter_(2, truth[..., None], -torch.inf).amax(2)
