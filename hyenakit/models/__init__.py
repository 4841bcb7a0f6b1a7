"""Whole models, built from any pattern of mixers."""

from hyenakit.models.backbone import Backbone
from hyenakit.models.classifier import SequenceClassifier
from hyenakit.models.io.loading import load
from hyenakit.models.language_model import LanguageModel
from hyenakit.models.stack import Stack
from hyenakit.models.tokenizer import ByteTokenizer, JsonTokenizer

__all__ = [
    "Backbone",
    "ByteTokenizer",
    "JsonTokenizer",
    "LanguageModel",
    "SequenceClassifier",
    "Stack",
    "load",
]
