"""A class, or any numbers, for each whole sequence."""

from typing import Any

import torch
from torch import Tensor

from hyenakit.inference import chunks
from hyenakit.layers.checks import check_counts
from hyenakit.models.backbone import Backbone
from hyenakit.models.model import Model
from hyenakit.ops.runtime.precision import autocast_disabled


class SequenceClassifier(Model):
    """A backbone, its features pooled over each sequence, and a linear head.

    The `outputs` are logits of classes or predicted values. `pool` is "mean", "last" or "max".
    These are saved with the model if you assign them: `tokenizer`; `classes`, a name for each
    logit; `multilabel`, if each class is a yes or no of its own; and `value_names`, for values.
    """

    def __init__(self, backbone: Backbone, outputs: int, *, pool: str = "mean") -> None:
        if not isinstance(backbone, Backbone):
            raise TypeError(
                "backbone must be a Backbone, such as a model's .backbone; "
                f"got a {type(backbone).__name__}"
            )
        check_counts(outputs=outputs)
        chunks.check_pool(pool)
        weight = backbone.embedding.weight
        head = torch.nn.Linear(backbone.d_model, outputs, device=weight.device, dtype=weight.dtype)
        super().__init__(backbone, head)
        self.outputs, self.pool = outputs, pool
        self.classes: list[str] | None = None
        self.multilabel = False
        self.value_names: list[str] | None = None

    def forward(self, ids: Tensor, *, mask: Tensor | None = None) -> Tensor:
        """(batch, length) token ids to (batch, outputs). A row of only padding pools to zeros."""
        mask = self._checked(ids, mask)
        return self._outputs(chunks.whole(self.backbone, ids, mask), mask)

    def _of_right_padded(self, ids: Tensor, mask: Tensor | None) -> Tensor:
        """`forward`, without the host's wait to learn whether the mask has a gap."""
        x = self.backbone(ids, mask=None if self.backbone.causal else mask)
        return self._outputs(x if mask is None else x.masked_fill(~mask[..., None], 0), mask)

    def _outputs(self, x: Tensor, mask: Tensor | None) -> Tensor:
        return self._of_pooled(chunks.pooled([(slice(None), x)], mask, self.pool))

    def _of_pooled(self, pooled: Tensor) -> Tensor:
        with autocast_disabled(pooled.device):  # bfloat16 cannot tell a value of 3000 from 3010.
            return self.head(pooled.to(next(self.head.parameters(), pooled).dtype))

    def _head_settings(self) -> dict[str, Any]:
        for key, names in {"classes": self.classes, "value_names": self.value_names}.items():
            if names is not None and len(names) != self.outputs:
                raise ValueError(f"{key} must name {self.outputs} outputs, got {len(names)}")
        head = {"outputs": self.outputs, "pool": self.pool, "classes": self.classes}
        # Older versions read a file without these.
        later = {"multilabel": self.multilabel, "value_names": self.value_names}
        return {"kind": "SequenceClassifier", **head, **{k: x for k, x in later.items() if x}}

    @staticmethod
    def _built(**keywords: Any) -> Model:
        outputs, pool, classes = (keywords.pop(name) for name in ("outputs", "pool", "classes"))
        later = keywords.pop("multilabel", False), keywords.pop("value_names", None)
        model = SequenceClassifier(Backbone(**keywords), outputs, pool=pool)
        model.classes, (model.multilabel, model.value_names) = classes, later
        return model
