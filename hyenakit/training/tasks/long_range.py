"""Published tests of long-range learning: long recall, multi-query recall and ListOps."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from hyenakit.data import listops, recall
from hyenakit.data.examples import LabelledBatch, in_order, shuffled
from hyenakit.data.generated import GeneratedBatches, Rule, generate
from hyenakit.data.recall import Questions
from hyenakit.models import LanguageModel, SequenceClassifier
from hyenakit.ops.runtime.dispatch import bind
from hyenakit.training.config import assembly, schema
from hyenakit.training.tasks.generated import Generated, recall_model
from hyenakit.training.tasks.loss import head_cross_entropy

# Of long recall's training loss. As one place among thousands, the answer would teach nothing
# about the marker before it. This is the weight of all the pairs of one key.
ANSWER_SHARE = 1 / 15


class LongRange(Generated):
    """Three splits of a `rule`'s examples. Each has its own seed, so no size changes another."""

    unit = "nats per answer"
    rule: Rule
    to_batch: Callable[..., Any]

    def _make_batches(self) -> None:
        config, counts = self.config, (self.examples, self.held_out, self.held_out)
        size, seed = config.data.batch_size, config.seed
        train, val, test = (
            generate(self.rule, count, config.data.length, [seed, number])
            for number, count in enumerate(counts, 1)
        )
        order = shuffled(self.examples, batch_size=size, steps=config.trainer.max_steps, seed=seed)
        self.train_batches = GeneratedBatches(train, order, self.to_batch)
        self.val_batches, self.test_batches = (
            GeneratedBatches(examples, in_order(self.held_out, batch_size=size), self.to_batch)
            for examples in (val, test)
        )


class Recall(LongRange):
    """A language model whose head runs only at the places that ask."""

    model: LanguageModel
    predicts_next_token = True
    to_batch = Questions
    vocab_size: int
    small_weights = True

    def forward(self, batch: Questions) -> Tensor:
        return self.model.head(_at(batch.places, self._features(batch)))

    def loss(self, batch: Questions) -> Tensor:
        return self._mean_loss(_at(batch.places, self._features(batch)), batch.targets)

    def _features(self, batch: Questions) -> Tensor:
        return self.model.backbone(batch.inputs.long())

    def _mean_loss(self, x: Tensor, targets: Tensor) -> Tensor:
        total = head_cross_entropy(
            x.flatten(0, 1),
            self.model.head.weight,
            targets.long().flatten(),
            compiled=self.compiled,
            backend=bind(self.config.backend)["cross_entropy"],
        )
        return total / targets.numel()

    def _model(self, config: schema.Config) -> LanguageModel:
        return recall_model(config, config.model, self.vocab_size, self.small_weights)


class Mqar(Recall):
    rule, vocab_size = staticmethod(recall.mqar), recall.MQAR_VOCAB_SIZE
    examples, held_out = 100_000, 3000


class LongRecall(Recall):
    """Training also scores the value of every pair, which is mostly one that has been seen."""

    rule, vocab_size = staticmethod(recall.long_recall), recall.LONG_VOCAB_SIZE
    examples, held_out = 2000, 500
    small_weights = False  # From those, it stalls at guessing each example's commonest value.

    def loss(self, batch: Questions) -> Tensor:
        if not self.training:
            return super().loss(batch)
        x = self._features(batch)
        pairs = self._mean_loss(x[:, :-2:2], batch.inputs[:, 1:-2:2])
        return pairs.lerp(self._mean_loss(x[:, -1:], batch.targets), ANSWER_SHARE)


class ListOps(LongRange):
    """A classifier of an expression's pooled features. Every row is padded to one length."""

    model: SequenceClassifier
    packed = True  # A mask reaches the convolutions as segments.
    rule, to_batch = staticmethod(listops.listops), staticmethod(listops.padded)
    examples, held_out = 96_000, 2000

    def forward(self, batch: LabelledBatch) -> Tensor:
        return self.model._of_right_padded(batch.inputs.long(), batch.mask).float()

    def loss(self, batch: LabelledBatch) -> Tensor:
        return F.cross_entropy(self(batch), batch.targets)

    def _model(self, config: schema.Config) -> SequenceClassifier:
        backbone = assembly.language_model(config.model, len(listops.TOKENS)).backbone
        model = SequenceClassifier(backbone, listops.DIGITS, pool=config.pool or "mean")
        model.classes = list(listops.TOKENS[: listops.DIGITS])
        if not backbone.causal:
            assembly.check_mixers_take(model, "mask", "classify with a bidirectional model")
        assembly.fit_to_run(model, config)
        return model


def _at(places: Tensor, x: Tensor) -> Tensor:
    """(batch, questions, d_model) of (batch, length, d_model)."""
    return x.gather(1, places[..., None].expand(-1, -1, x.shape[-1]))
