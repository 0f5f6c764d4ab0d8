"""Question answering over stories."""

from gatework.qa.datasets import read_facts
from gatework.qa.estimator import Answer, StoryReader
from gatework.qa.memory_network import MemoryNetwork
from gatework.qa.query_reduction import ReductionNetwork
from gatework.qa.synthetic_data import make_stories

__all__ = ["Answer", "MemoryNetwork", "ReductionNetwork", "StoryReader", "make_stories", "read_facts"]
