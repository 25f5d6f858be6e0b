"""Rounding one stack to int8 or int4, a layer at a time, and measuring what that costs.

Each layer is run three times. A calibration text shows how to smooth it. A held-out text is run
before and after rounding, which gives the loss. For int4, the smoothed layer is also run on a long
text, which shows how its inputs are correlated.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from ct2stream.convert.direct.checkpoint import Array, Checkpoint
from ct2stream.convert.direct.declaration import Layer, Plan, Stack
from ct2stream.convert.direct.forward import ForwardPass, Tensors, soft_cap
from ct2stream.convert.direct.grid import Moments
from ct2stream.convert.direct.rounding import Rounded, round_rows
from ct2stream.convert.direct.smoothing import massiveness, smooth_layer, smooth_output
from ct2stream.convert.loss import perplexity_rise, vector_error
from ct2stream.convert.samples import Samples

_TOO_MASSIVE = 25  # in int4, a matrix whose output has a higher `massiveness` keeps 8 bits
_LAST = {"o", "cross_o", "down"}  # the roles whose outputs are added to the hidden states


class Quantizer:
    """`own` holds the tensors outside the layers, except the embeddings and the output matrix."""

    def __init__(
        self,
        plan: Plan,
        stack: Stack,
        checkpoint: Checkpoint,
        own: Tensors,
        samples: Samples,
        encoder: "Quantizer | None",
    ) -> None:
        self._stack, self._checkpoint, self._own, self._encoder = stack, checkpoint, own, encoder
        self._smoothed, self._pooled = plan.smoothed, plan.pooled
        self.output_scales: Array | float = 1.0  # for the matrices that read the stack's output

        def begin(ids: np.ndarray, before: ForwardPass | None, int8: bool = False) -> ForwardPass:
            if before:  # a decoder is given the encoder's text again, one token behind
                ids = np.insert(ids[:, :-1], 0, plan.start_id or 0, axis=1)
            hidden = stack.tensors["embeddings"].read(checkpoint, ids.ravel().tolist())
            if int8:
                levels, scales = round_rows(hidden, paired=False)
                hidden = levels / scales[:, None]
            hidden = hidden.reshape(*ids.shape, -1) * stack.embedding_scale
            if "positions" in own:
                hidden += own["positions"][: ids.shape[1]]
            if "token_types" in own:
                hidden += own["token_types"][0]
            memory = before.hidden if before else None
            begun = ForwardPass(stack, plan.epsilon, hidden, memory)
            begun.normalize(own, "embeddings_norm")
            return begun

        self._calibration: ForwardPass = begin(
            samples.calibration, encoder._calibration if encoder else None
        )
        self._exact: ForwardPass = begin(samples.held_out, encoder._exact if encoder else None)
        self._int8: ForwardPass = begin(samples.held_out, encoder._int8 if encoder else None, True)
        self._long: list[ForwardPass] = [
            begin(ids, encoder._long[i] if encoder else None) for i, ids in enumerate(samples.long)
        ]

    def round_layer(self, layer: Layer, tensors: Tensors) -> dict[str, Rounded]:
        """Return the rounded matrices. Smoothing changes the other tensors in place."""
        self._exact.step(layer, tensors, {})
        massive: dict[str, float] = {}
        if self._smoothed:
            self._calibration.step(layer, tensors, {})
            outputs = self._calibration.outputs
            massive = {role: massiveness(outputs[role]) for role in outputs.keys() & _LAST}
            smooth_layer(self._stack, tensors, self._calibration.inputs, massive, bool(self._long))
            if self._encoder:
                for role in ("cross_k", "cross_v"):
                    tensors[role] *= self._encoder.output_scales
        rounded = self._round_to_grids(layer, tensors, massive) if self._long else {}
        rounded |= {role: round_rows(tensors[role]) for role in self._exact.inputs.keys() - rounded}
        self._int8.step(layer, tensors, rounded)
        return rounded

    def _round_to_grids(
        self, layer: Layer, tensors: Tensors, massive: dict[str, float]
    ) -> dict[str, Rounded]:
        """Round to 4 bits, except where a matrix's massive outputs would magnify its errors."""
        spared = {role for role in ("o", "down") if massive.get(role, 0) > _TOO_MASSIVE}
        readers: dict[int, list[str]] = {}  # the roles that read each input
        for role, x in self._exact.inputs.items():
            if role not in spared:
                readers.setdefault(id(x), []).append(role)
        moments = [(roles, Moments(tensors[roles[0]].shape[1])) for roles in readers.values()]
        for part in self._long:
            part.step(layer, tensors, {})
            for roles, sums in moments:
                sums.add(part.inputs[roles[0]])
            part.inputs, part.outputs = {}, {}
        rounded: dict[str, Rounded] = {}
        for roles, sums in moments:
            rounded |= zip(roles, sums.round([tensors[role] for role in roles]), strict=True)
        return rounded

    def finish(self) -> float:
        """Smooth the final norm in `own`, and return the loss. Call this after the last layer."""
        own, output = self._own, self._stack.tensors.get("output")
        exact_bias = own.get("output_bias")
        self._exact.normalize(own, "norm")
        if self._smoothed:
            self._calibration.normalize(own, "norm")
            blocks = partial(output.blocks, self._checkpoint) if output else None
            self.output_scales = smooth_output(own, self._calibration.hidden, blocks)
        for each in (self._int8, *self._long):
            each.normalize(own, "norm")
        exact, int8 = (x.hidden.reshape(-1, x.hidden.shape[-1]) for x in (self._exact, self._int8))
        if output is None:
            return vector_error(exact, int8 * self.output_scales)
        if self._pooled:  # one token stands for a whole text, so the worst text counts
            rounded = self._int8.hidden[:, -1] * self.output_scales
            return max(map(vector_error, self._exact.hidden[:, -1], rounded))

        def logits() -> Iterator[tuple[Array, Array]]:
            end = 0
            for block in output.blocks(self._checkpoint):
                tokens = slice(end, end := end + len(block))
                rounded = round_rows(block * self.output_scales)
                yield (
                    self._finish_logits(exact @ block.T, exact_bias, tokens),
                    self._finish_logits(rounded.multiply(int8), own.get("output_bias"), tokens),
                )

        return perplexity_rise(logits())

    def _finish_logits(self, logits: Array, bias: Array | None, tokens: slice) -> Array:
        if bias is not None:
            logits += bias.ravel()[tokens]
        return soft_cap(logits, self._stack.softcap)
