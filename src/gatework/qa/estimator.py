"""`gatework.StoryReader`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from gatework.errors import InputError
from gatework.qa.copying import MAX_SPAN_LENGTH, CopyCorpus, find_listed_answers
from gatework.qa.corpus import Corpus, Vocabulary, normalize_answer, split_validation
from gatework.qa.datasets import MAX_WORDS, Example, Stories, read_examples, validate_facts, validate_sentence
from gatework.qa.memory_network import MemoryNetwork
from gatework.qa.names import NameMerger
from gatework.qa.pointer_network import PointerNetwork
from gatework.qa.prediction import Prediction, predict_copied_answers, predict_listed_answers
from gatework.qa.query_reduction import ReductionNetwork
from gatework.qa.settings import Settings, resolve_settings
from gatework.qa.train import train_memory_network, train_pointer_network
from gatework.store import ModelFile, write_model
from gatework.training import ProgressCallback
from gatework.training.config import validate_range
from gatework.training.devices import resolve_device, use_seed
from gatework.training.loading import open_model

KIND = "qa"
MIN_QUESTIONS = 10
_MAX_POSITIONS = 16  # Match features cost time per position, and later positions are too rare to learn.


@dataclass(frozen=True)
class Answer:
    """The result of `StoryReader.ask`."""

    answer: str
    probability: float  # normalized over the answers that the model can give
    facts: list[str]  # the facts that fit the memory, oldest first
    attention: list[list[float]]  # (hops, facts), in [0, 1]
    unknown: list[str]  # out-of-vocabulary words
    dropped: int  # the number of older facts that did not fit the memory
    overlong: int  # the number of facts with more words than any training sentence
    source: int | None = None  # the index in `facts` of the fact that the answer is copied from


class TrainedModel(NamedTuple):
    network: nn.Module  # the selected restart, on the CPU
    vocabulary: Vocabulary
    memory_size: int
    max_sentence_length: int
    max_span_length: int  # of a copied answer, in words


class StoryReader:
    """Answers a question about a list of facts with words from a fact, or with a training answer.

    Args:
        recipe: `default` (a Query-Reduction Network that can copy), or `paper`, `paper-joint` or
            `paper-nonlinear` (End-to-End Memory Networks).
        **settings: Overrides of the recipe, such as `restarts`, `hops` and `seed`. See docs/qa.md.

    Raises:
        InputError: The recipe or a setting is invalid. The methods raise it for invalid stories, and if
            the model has not been trained.
    """

    def __init__(self, recipe: str = "default", **settings: Any) -> None:
        self.settings = resolve_settings(recipe, settings)
        self.validation: dict[str, Any] = {}  # the validation metrics of the last `fit`
        self._trained: TrainedModel | None = None

    @property
    def trained(self) -> TrainedModel:
        if self._trained is None:
            raise InputError("This StoryReader has not been trained. Call fit, or gatework.load.")
        return self._trained

    def fit(
        self,
        stories: Stories,
        valid: Stories | None = None,
        *,
        device: str | torch.device = "cpu",
        encoding: str = "utf-8",
        progress: ProgressCallback | None = None,
    ) -> Self:
        """Train all restarts together, keep the best one, and return `self`.

        Args:
            stories: A path, or an iterable of paths or of records with `facts`, `question` and `answer`.
            valid: Validation stories. By default, 10% of the questions are held out.
            device: The training device. The trained model is always on the CPU.
            encoding: The encoding of the files.
            progress: Called with the completed and maximum epoch counts.
        """
        if self.settings.network == "reduction":  # loaded from a file; its successor takes the same settings
            self.settings = replace(self.settings, network="pointer")
        settings, device = self.settings, resolve_device(device)
        examples = list(chain(*read_examples(stories, encoding).values()))
        if len(examples) < MIN_QUESTIONS:
            raise InputError(
                f"Training needs at least {MIN_QUESTIONS} questions, not {len(examples)}. Add more."
            )
        if valid is None:
            examples, valid_examples = split_validation(examples, settings.seed)
        else:
            valid_examples = list(chain(*read_examples(valid, encoding).values()))
        if settings.network == "memory":  # Ages beyond the longest training story would stay untrained.
            settings = replace(settings, memory=min(settings.memory, max(e.fact_count for e in examples)))
        can_copy = settings.network == "pointer"
        listed, span_length = find_listed_answers(examples, settings.memory) if can_copy else (None, 0)
        vocabulary = Vocabulary.from_examples(examples, settings.memory, listed)
        corpus, valid_corpus = (
            CopyCorpus(part, vocabulary, settings.memory, span_length)
            if can_copy
            else Corpus(part, vocabulary, settings.memory)
            for part in (examples, valid_examples)
        )
        if not valid_corpus.has_answerable_question():
            raise InputError(
                "No validation question has an answer that occurs in training"
                f"{' or in its story' * can_copy}. Give several questions for each answer."
            )
        width = int(corpus.sentence_lengths.max())
        train: Any = train_pointer_network if can_copy else train_memory_network
        with use_seed(settings.seed, device), torch.enable_grad():
            # A few long sentences must not add to the cost of every step.
            position_count = min(
                int(np.quantile(corpus.sentence_lengths, 0.99, method="higher")), _MAX_POSITIONS
            )
            network = _build_network(
                settings, vocabulary, position_count if can_copy else width, span_length
            ).to(device)
            weights = train(network, corpus, valid_corpus, settings, progress or (lambda *_: None))
            self._trained = _restore_model(settings, vocabulary, width, span_length, weights)
        self.validation = _compute_metrics(self._count_outcomes(valid_examples, Counter()))
        return self

    def ask(self, facts: Sequence[str], question: str) -> Answer:
        """Answer a question from the latest facts that fit the memory.

        Args:
            facts: The sentences of the story, oldest first.
            question: The question.

        Returns:
            The most probable answer, with its probability, its source and each hop's attention.
        """
        try:
            story, question = validate_facts(facts), validate_sentence(question, "the question")
        except InputError as error:
            raise InputError(f"Cannot answer: {error}") from None
        corpus, (prediction,) = self._predict_answers([Example(story, len(story), question, "")])
        model = self.trained
        return Answer(
            answer=prediction.answer,
            probability=prediction.probability,
            facts=story[-model.memory_size :],
            attention=prediction.attention.tolist(),
            unknown=list(corpus.unknown_words),
            dropped=max(len(story) - model.memory_size, 0),
            overlong=int((corpus.sentence_lengths[corpus.fact_ids] > model.max_sentence_length).sum()),
            source=prediction.source,
        )

    def evaluate(self, stories: Stories, *, encoding: str = "utf-8") -> dict[str, Any]:
        """Score every question. An answer that the model cannot give counts as an error.

        Args:
            stories, encoding: As in `fit`.

        Returns:
            `accuracy`, `questions`, `correct`, `unseen_answers` and `long_stories`, in total and for each
            of `files`, and the `unknown_words`.
        """
        total: Counter[str] = Counter()
        unknown_words: Counter[str] = Counter()
        files = {}
        for name, examples in read_examples(stories, encoding).items():
            total.update(counts := self._count_outcomes(examples, unknown_words))
            files[name] = _compute_metrics(counts)
        by_frequency = [word for word, _ in unknown_words.most_common()]
        return _compute_metrics(total) | {"unknown_words": by_frequency, "files": files}

    def save(self, path: str | Path) -> None:
        """Write the model to `path` atomically. Raise `StoreError` if that is not possible."""
        network, vocabulary, memory_size, width, max_span_length = self.trained
        settings = asdict(replace(self.settings, memory=memory_size))
        info = {
            "settings": settings,
            "width": width,
            "max_span_length": max_span_length,
            "answers": vocabulary.answers,
            "words": vocabulary.words,
        }
        write_model(path, ModelFile(KIND, info, network.state_dict()))

    @classmethod
    def load(cls, path: str | Path, cell: Any = None) -> Self:
        """Return the model saved at `path`, or raise `StoreError`. `gatework.load`'s `cell` is unused."""
        reader = cls()
        with open_model(path, KIND) as model_file:
            info = model_file.info
            reader.settings = Settings(**info["settings"])
            vocabulary, width = Vocabulary(info["answers"], info["words"]), info["width"]
            span_length = validate_range(
                "max_span_length", info.get("max_span_length", 0), 0, MAX_SPAN_LENGTH
            )
            if not ((vocabulary.answers or span_length) and 1 <= width <= MAX_WORDS):
                raise ValueError(f"{len(vocabulary.answers)} answers and width {width}")
            reader._trained = _restore_model(
                reader.settings, vocabulary, width, span_length, model_file.tensors
            )
        return reader

    def _predict_answers(self, examples: list[Example]) -> tuple[Corpus, Iterator[Prediction]]:
        network, vocabulary, memory_size, _, max_span_length = self.trained
        if isinstance(network, PointerNetwork):
            merger = NameMerger(vocabulary.ids, memory_size)
            examples = [*map(merger.rewrite_example, examples)]
            copy_corpus = CopyCorpus(examples, vocabulary, memory_size, max_span_length)
            unknown_counts = copy_corpus.unknown_words.items()
            copy_corpus.unknown_words = Counter({merger.names.get(w, w): n for w, n in unknown_counts})
            return copy_corpus, predict_copied_answers(network, copy_corpus, examples, merger)
        corpus = Corpus(examples, vocabulary, memory_size)
        return corpus, predict_listed_answers(network, corpus)

    def _count_outcomes(self, examples: list[Example], unknown_words: Counter[str]) -> Counter[str]:
        """Count the questions by outcome, and add their out-of-vocabulary words to `unknown_words`."""
        corpus, predictions = self._predict_answers(examples)
        unknown_words.update(corpus.unknown_words)
        counts = Counter(questions=len(examples), correct=0, unseen_answers=0, long_stories=0)
        for example, prediction in zip(examples, predictions):
            is_correct = normalize_answer(prediction.answer) == normalize_answer(example.answer)
            counts["correct"] += is_correct
            counts["unseen_answers"] += not (is_correct or prediction.is_answerable)
            counts["long_stories"] += example.fact_count > self.trained.memory_size
        return counts


def _compute_metrics(counts: Counter[str]) -> dict[str, Any]:
    return {"accuracy": counts["correct"] / counts["questions"], **counts}


def _build_network(settings: Settings, vocabulary: Vocabulary, width: int, max_span_length: int) -> nn.Module:
    options = {name: getattr(settings, name) for name in ("size", "hops", "restarts")}
    if settings.network == "memory":
        for name in "memory", "layerwise", "position_encoding", "noise", "nonlinear":
            options[name] = getattr(settings, name)
        return MemoryNetwork(len(vocabulary), width=width, **options)
    options |= {"vocabulary": len(vocabulary), "answers": 1 + len(vocabulary.answers), "width": width}
    if settings.network == "reduction":
        return ReductionNetwork(**options)
    return PointerNetwork(**options, max_span_length=max_span_length)


def _restore_model(
    settings: Settings, vocabulary: Vocabulary, width: int, max_span_length: int, weights: dict[str, Tensor]
) -> TrainedModel:
    position_count = width if settings.network == "memory" else len(weights["places"])
    network = _build_network(replace(settings, restarts=1), vocabulary, position_count, max_span_length)
    network.load_state_dict(weights)
    return TrainedModel(network.eval(), vocabulary, settings.memory, width, max_span_length)
