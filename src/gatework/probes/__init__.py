"""Experiments on long-range memory. Each returns a `Result`, which `gatework.report.save_plot` plots."""

from gatework.probes.ablation import mogrifier
from gatework.probes.gradient_flow import gradients
from gatework.probes.long_range_tasks import adding, recall
from gatework.probes.result import Panel, Result
from gatework.probes.reverse_copy_task import reverse_copy

__all__ = ["Panel", "Result", "adding", "gradients", "mogrifier", "recall", "reverse_copy"]
