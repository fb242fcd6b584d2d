"""What one call asks for."""

from typing import NamedTuple

from edgekit.bundle import Head

DEFAULT_IOU = 0.7
MAX_CANDIDATES = 4096


class CallOptions(NamedTuple):
    conf: float = 0.25
    iou: float | None = None  # None: the head's own
    max_det: int = 300
    multi_label: bool = False
    classes: tuple[int, ...] | None = None
    suppress: bool = True  # False: the candidates themselves are wanted
    raw: bool = False  # the network's own outputs are wanted

    def for_head(self, head: Head | None) -> "CallOptions":
        """These options with the head's own settings filled in. Afterwards `iou=None` means no NMS."""
        own_iou = head.iou if head else DEFAULT_IOU
        iou = (own_iou if self.iou is None else self.iou) if self.suppress else None
        if head is None:
            return self._replace(iou=iou)
        return self._replace(
            iou=iou,
            max_det=min(self.max_det, head.top_k or self.max_det),
            multi_label=self.multi_label if head.multi_label is None else head.multi_label,
        )
