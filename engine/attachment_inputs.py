"""Turns the attachments of a step's sequences into its inputs, and runs the vision tower for rows that are due."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..graph.ops import Input
from ..models.common.step import AHEAD, AXIS_POSITIONS, IMAGE_ROW_COUNT, IMAGE_ROW_OF, IMAGE_ROWS, IS_IMAGE
from ..passes.adapters import ADAPTER_SCALES
from ..scheduler.loaded import Loaded
from ..scheduler.trials import PREFILL, VISION
from ..text.chat.images import ImageRows
from .attachments import NOTHING_ATTACHED, Attachments
from .model import Model

Span = tuple[int, int, Sequence[int]]
"""A sequence, a position, and the tokens from there on."""


class UnreadableImageError(Exception):
    """It stops a step before that has changed anything. Its arguments are the attachments and the cause."""


class AttachmentInputs:
    def __init__(self, model: Model, loaded: Loaded) -> None:
        self._loaded = loaded
        self.of = [NOTHING_ATTACHED] * model.options.parallel
        """By sequence."""
        self.scales = model.adapters.scales if model.adapters else ()
        nodes = loaded.plan.phases[PREFILL].graph.nodes if model.projector else ()
        self._types = {node.op.key: node.type for node in nodes if isinstance(node.op, Input)}
        self.reads_images_whole = AHEAD in self._types
        self.are_needed = bool(self.scales or self._types)

    def detach_all(self) -> None:
        self.of = [NOTHING_ATTACHED] * len(self.of)

    def add(self, spans: Sequence[Span], inputs: dict[str, Any], sizes: dict[str, int]) -> None:
        if self.scales:
            inputs[ADAPTER_SCALES] = [self.of[each].scales or self.scales for each, _, fed in spans for _ in fed]
        if AXIS_POSITIONS in self._types:
            axes = [self.of[each].positions_on_axes(start, start + len(fed)) for each, start, fed in spans]
            inputs[AXIS_POSITIONS] = np.concatenate(axes)
        if IMAGE_ROWS in self._types:
            inputs |= self._image_inputs(spans)
            sizes[IMAGE_ROW_COUNT] = len(inputs[IMAGE_ROWS])

    def _image_inputs(self, spans: Sequence[Span]) -> dict[str, NDArray[Any]]:
        pieces = [np.zeros((1, self._types[IMAGE_ROWS].bounds[1]), np.float32)]  # the row of text
        is_image, ahead = np.zeros((2, sum(len(fed) for _, _, fed in spans)), np.int32)
        done = 0
        for sequence, start, fed in spans:
            attached = self.of[sequence]
            for first, rows in attached.images:
                low, high = max(first, start), min(first + rows.count, start + len(fed))
                if low < high:
                    pieces.append(self._encoded(attached, first, rows)[low - first : high - first])
                    here = slice(done + low - start, done + high - start)
                    is_image[here], ahead[here] = 1, range(high - low - 1, -1, -1)
                    if high == first + rows.count:
                        del attached.encoded[first]
            done += len(fed)
        return {
            IMAGE_ROWS: np.concatenate(pieces),
            IMAGE_ROW_OF: np.cumsum(is_image) * is_image,
            IS_IMAGE: is_image[:, None].astype(np.float32),
            AHEAD: ahead,
        }

    def _encoded(self, attached: Attachments, first: int, rows: ImageRows) -> NDArray[np.float32]:
        if first not in attached.encoded:
            try:
                arrays, sizes = rows.inputs()
            except Exception as error:  # such as a lack of memory
                raise UnreadableImageError(attached, error) from error
            runner = self._loaded.runners[VISION]
            runner.run(arrays, sizes)
            attached.encoded[first] = runner.output("rows", sizes).copy()
        return attached.encoded[first]
