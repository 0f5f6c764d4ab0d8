"""Language modelling."""

from gatework.lm.model import LanguageModel

__all__ = ["LanguageModel"]
