"""Decoding a network's logits into answers."""

import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from gatework.qa.copying import CopyBatch, CopyCorpus
from gatework.qa.corpus import Corpus
from gatework.qa.datasets import Example
from gatework.qa.names import NameMerger
from gatework.qa.pointer_network import PointerNetwork, logsumexp_by_story
from gatework.qa.query_reduction import get_attention
from gatework.text import tokenize


class Prediction(NamedTuple):
    answer: str
    probability: float
    source: int | None  # the index, among the facts in memory, of the fact that `answer` is copied from
    attention: Tensor  # (hops, at least as many facts)
    is_answerable: bool  # whether the expected answer was a candidate


@torch.no_grad()
def predict_listed_answers(network: nn.Module, corpus: Corpus) -> Iterator[Prediction]:
    answers = corpus.vocabulary.answers
    for batch in corpus.iterate_batches():
        logits, attention = network(*batch[:3])
        probabilities, indices = logits[:, 0, 1 : 1 + len(answers)].softmax(1).max(1)
        rows = zip(indices.tolist(), probabilities.tolist(), attention[:, 0], batch.answer.tolist())
        for index, probability, weights, answer_id in rows:
            yield Prediction(answers[index], probability, None, weights, answer_id > 0)


@torch.no_grad()
def predict_copied_answers(
    network: PointerNetwork, corpus: CopyCorpus, examples: Sequence[Example], merger: NameMerger
) -> Iterator[Prediction]:
    """`corpus` encodes `examples`, which `merger` has rewritten."""
    answers = corpus.vocabulary.answers
    for indices in corpus.split_indices():
        batch = corpus.get_copy_batch(indices)
        tokens, candidates = batch.tokens, batch.candidates
        encoding = network.encode_stories(tokens)
        logits = network.score_candidates(tokens, encoding, candidates)
        probabilities = (
            logits - logsumexp_by_story(logits, candidates.stories, len(indices))[candidates.stories]
        ).exp()
        attention, answerable = (
            get_attention(tokens, encoding)[:, 0],
            set(candidates.stories.numpy()[batch.is_target]),
        )
        for row, (candidate, probability) in enumerate(_select_answers(batch, probabilities[:, 0].numpy())):
            if (span := candidate - len(indices) * len(answers)) < 0:
                answer, source = answers[candidate % len(answers)], None
            else:
                start, end = candidates.span_starts[span], candidates.span_ends[span]
                source, example = int(tokens.fact_steps[tokens.sentences[start]]), examples[indices[row]]
                fact = example.story[example.fact_count - corpus.story_lengths[indices[row]] + source]
                answer = extract_span(fact, int(tokens.from_start[start]), int(tokens.from_start[end]))
                answer = merger.restore_names(answer, fact)
            yield Prediction(answer, probability, source, attention[row], row in answerable)


def extract_span(fact: str, first: int, last: int) -> str:
    """Return tokens `first` to `last` as `fact` spells them."""
    text = fact if fact.isascii() else unicodedata.normalize("NFKC", fact)
    if len(tokenize(text)) != len(tokenize(fact.casefold())):  # case folding can change the tokenization
        text = unicodedata.normalize("NFKC", fact.casefold())
    tokens, starts, offset = tokenize(text), [], 0
    for token in tokens:
        starts.append(text.index(token, offset))
        offset = starts[-1] + len(token)
    return text[starts[first] : starts[last] + len(tokens[last])]


def _select_answers(batch: CopyBatch, probabilities: np.ndarray) -> list[tuple[int, float]]:
    """For each story, return its most probable answer's best candidate, and the sum over its candidates."""
    stories = batch.candidates.stories.numpy()
    answer_ids = np.unique(batch.keys, return_inverse=True)[1]
    groups = np.unique(stories * len(answer_ids) + answer_ids, return_inverse=True)[1]
    totals = np.bincount(groups, probabilities)[groups]
    order = np.lexsort((probabilities, totals, stories))
    best = order[np.bincount(stories).cumsum() - 1]
    return list(zip(best.tolist(), totals[best].clip(max=1).tolist()))
