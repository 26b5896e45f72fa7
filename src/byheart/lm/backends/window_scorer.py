"""The extraction test: does greedy decoding of a prompt give its continuation?

It does exactly when each continuation token is the likeliest one given the true tokens before it. So nothing
is generated, and a window is dropped at its first miss.
"""

import inspect
import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from byheart.errors import InputError
from byheart.lm.backends.decoder import Decoder, PromptTokens, cache_bytes
from byheart.lm.backends.early_exit import score_in_stages
from byheart.lm.backends.families import Parts, parts_of
from byheart.models.causal import CausalModel
from byheart.models.devices import evaluating, only_float32
from byheart.models.margins import Scores, rounding
from byheart.models.memory import batch_bytes, halved, ran_out
from byheart.models.threads import run_threads, threads_up_to
from byheart.progress import Advance, ignore

_log = logging.getLogger(__name__)

_FIRST_ROUND_TOKENS = 3  # most windows miss this early, so the plain pass looks no further at first
_CPU_BATCH_BYTES = 320 << 20  # for a lane's cache on the fast path, or the logits of the plain one
_LARGEST_BATCH = 1024
_PLAIN_BATCH_TOKENS = 4096
_MOST_LANES = 4
_LANE_WINDOWS = 32  # a smaller batch spends its time fetching weights, which every lane would do again


class Verdicts(NamedTuple):
    matched_tokens: NDArray[np.int32]  # the length of the correct greedy prefix
    margin: NDArray[np.float32]  # the least (true logit - best other), up to and including the first miss


class WindowScorer:
    """Tests windows of one shape against one model."""

    def __init__(
        self, model: CausalModel, window_tokens: int, continuation_tokens: int, batch_size: int | None = None
    ) -> None:
        """`window_tokens` is the longest window, BOS included."""
        self._module, self._device, self._vocabulary = model.module, model.device, model.vocabulary
        self._continuation, self._batch_size = continuation_tokens, batch_size
        self._short_rope_tokens = model.short_rope_tokens
        self._keeps_logits = "logits_to_keep" in inspect.signature(self._module.forward).parameters
        generator = torch.Generator().manual_seed(0)
        probe = torch.randint(self._vocabulary, (2, window_tokens), generator=generator).to(self._device)
        with evaluating(self._module, self._device):
            with only_float32(self._module):
                self._check_causal(probe, model.name)
            self._parts = parts_of(self._module, window_tokens - 1) if model.dtype == "float32" else None
            if self._parts and not self._agrees(self._parts, probe):
                _log.warning("The fast path does not match %s, so its own slower pass is used.", model.name)
                self._parts = None
        self._capacity = batch_size or self._fitting_batch(window_tokens)
        self._length = window_tokens - 1
        self._decoders: list[Decoder] = []  # one a lane; kept, because fresh memory is slow to touch

    @property
    def method(self) -> str:
        return "fast" if self._parts else "plain"

    def __call__(self, windows: NDArray[np.int64], advance: Advance = ignore) -> Verdicts:
        """The verdicts on `windows`, (count, prompt + continuation). Equal windows are tested once."""
        while True:
            try:
                return self._test(windows, advance)
            except RuntimeError as error:
                if not ran_out(error):
                    raise
            self._decoders.clear()
            self._capacity = halved(min(self._capacity, len(windows)))

    def _test(self, windows: NDArray[np.int64], advance: Advance) -> Verdicts:
        unique, copy_of, copies = np.unique(windows, axis=0, return_inverse=True, return_counts=True)
        distinct = torch.from_numpy(unique).to(self._device)
        matched, margin = np.empty(len(unique), np.int32), np.empty(len(unique), np.float32)

        def lane(number: int, share: slice) -> Iterator[int]:
            scores = Scores(distinct[share], self._continuation)
            for rows in self._score(distinct[share], scores, number, known):
                yield int(copies[share][rows.cpu().numpy()].sum())
            tokens, least, doubtful = scores.verdicts()
            # Rounding varies with the batch, so a near-tie goes to the model's own pass on it alone.
            for row in doubtful.nonzero():
                tokens[row], least[row] = self._alone(distinct[share][row])
                yield 0
            matched[share], margin[share] = tokens.cpu().numpy(), least.cpu().numpy()

        with evaluating(self._module, self._device):
            prompts = distinct[:, : -self._continuation]
            known = PromptTokens.where_useful(self._parts, prompts) if self._parts else None
            count = self._prepare_lanes(len(unique))
            run_threads([lane(number, slice(number, None, count)) for number in range(count)], advance)
        return Verdicts(matched[copy_of.ravel()], margin[copy_of.ravel()])

    def _fitting_batch(self, window_tokens: int) -> int:
        budget = _CPU_BATCH_BYTES if self._device.type == "cpu" else batch_bytes(self._device)
        if self._parts:
            return max(1, min(budget // cache_bytes(self._parts, window_tokens - 1), _LARGEST_BATCH))
        logits = 4 * self._vocabulary * (self._continuation if self._keeps_logits else window_tokens)
        return max(
            1,
            min(
                budget // logits, _PLAIN_BATCH_TOKENS // window_tokens if self._device.type == "cpu" else _LARGEST_BATCH
            ),
        )

    def _prepare_lanes(self, windows: int) -> int:
        if not self._parts:
            return 1
        may_split = self._device.type == "cpu" and not self._batch_size and self._capacity >= _LANE_WINDOWS
        count = threads_up_to(min(_MOST_LANES, windows // _LANE_WINDOWS)) if may_split else 1
        capacity = min(self._capacity, -(-windows // count))
        if len(self._decoders) < count or self._decoders[0].capacity != capacity:
            self._decoders.clear()
            self._decoders += [Decoder(self._parts, self._length, capacity, self._device) for _ in range(count)]
        return count

    def _score(self, windows: Tensor, scores: Scores, lane: int, known: PromptTokens | None) -> Iterator[Tensor]:
        """Fill in `scores`, and yield the rows of each batch."""
        if self._parts:
            yield from score_in_stages(self._decoders[lane], windows, scores, known)
        else:
            for rows in torch.arange(len(windows), device=self._device).split(self._capacity):
                self._plain(windows, scores, rows)
                yield rows

    def _alone(self, window: Tensor) -> tuple[Tensor, Tensor]:
        scores = Scores(window, self._continuation)
        self._plain(window, scores, torch.arange(1, device=self._device))
        return scores.verdicts()[:2]

    def _plain(self, windows: Tensor, scores: Scores, rows: Tensor) -> None:
        total = self._continuation
        prompt, done = windows.shape[1] - total, 0
        ends = {min(_FIRST_ROUND_TOKENS, total), total}
        if self._short_rope_tokens and prompt <= self._short_rope_tokens:  # no round may cross longrope's limit
            ends.add(min(self._short_rope_tokens - prompt + 1, total))
        for end in sorted(ends):
            logits = self._logits(windows[rows, : prompt + end - 1], end - done)
            truth = windows[rows, prompt + done : prompt + end]
            right = logits.argmax(2) == truth  # an exact tie goes to the lower id, as in `generate`
            rows, done = rows[scores.record(rows, done, *_own_and_rival(logits, truth), right)], end
            if not len(rows):
                break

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
        if (
            getattr(output, "logits", None) is None
            or output.logits.ndim != 3
            or output.logits.shape[2] < self._vocabulary
        ):
            raise InputError("The model predicts no tokens. Load it with AutoModelForCausalLM.")
        return output.logits[:, -last:].float()

    def _check_causal(self, probe: Tensor, name: str) -> None:
        """A model that can see the token it predicts would seem to know everything."""
        pair = probe[:1, :4].repeat(2, 1)
        pair[1, -1] = (pair[1, -1] + 1) % self._vocabulary
        first, second = self._logits(pair, pair.shape[1])[:, :-1]
        if ((first - second).abs() > 1e-5 + 1e-4 * first.abs().max()).any():
            raise InputError(f"{name} looks at later tokens, so it is no causal language model. Give one that is.")

    def _agrees(self, parts: Parts, probe: Tensor) -> bool:
        """Whether the fast path gives this very model's logits, on random windows."""
        truth, decoder = probe[:, -self._continuation :], Decoder(parts, probe.shape[1] - 1, len(probe), self._device)
        states = decoder.start(probe[:, : -self._continuation])
        if self._continuation > 1:
            states = torch.cat([states, decoder.extend(truth[:, :-1])], 1)
        fast = torch.stack(decoder.logits(states, truth))
        plain = torch.stack(_own_and_rival(self._logits(probe[:, :-1], self._continuation), truth))
        error, allowed = (fast - plain).abs(), rounding(plain.abs().max())
        # Non-finite logits pass here, to be reported by the test itself.
        return not (error.mean() > allowed / 2 or error.max() > 8 * allowed)


def _own_and_rival(logits: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
    """The true tokens' logits and the best of the others. Overwrites `logits`."""
    own = logits.gather(2, truth[..., None])[..., 0]
    return own, logits.scatter_(2, truth[..., None], -torch.inf).amax(2)
