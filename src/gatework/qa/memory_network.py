"""End-to-End Memory Networks."""

import torch
from torch import Tensor, nn


class MemoryNetwork(nn.Module):
    """The network of Sukhbaatar et al. (2015), following their reference implementation.

        m_i = sum_j l_j * A x_ij      c_i = sum_j l_j * C x_ij      u = sum_j l_j * B q_j
        each hop:  p = softmax_i(u . m_i),  u <- u + sum_i p_i c_i      answer: W u

    A fact's age is appended to it as one more word. Setting the attribute `linear` removes the softmax.

    Args:
        vocabulary, size, hops: The vocabulary size, the embedding size and the number of hops.
        memory: The number of slots. An empty slot has score 0 and takes part in the softmax.
        width: The sentence length that the position encoding `l` spans.
        restarts: The number of independent copies, on the second-last axis of every parameter.
        layerwise: Use the tables B, A, C and W, with `u <- H u + ...`. Otherwise there are `hops + 1`
            tables: B is the first, W is the last, and each hop's C is the next hop's A.
        position_encoding: If False, `l` is 1 (bag of words).
        noise: In training, jitter the ages as if up to this fraction of empty facts were inserted.
        nonlinear: Apply a ReLU after each hop.
    """

    def __init__(
        self,
        vocabulary: int,
        size: int = 20,
        hops: int = 3,
        memory: int = 50,
        width: int = 12,
        *,
        restarts: int = 1,
        layerwise: bool = False,
        position_encoding: bool = True,
        noise: float = 0.1,
        nonlinear: bool = False,
    ) -> None:
        super().__init__()
        self.vocabulary, self.hops, self.memory, self.width = vocabulary, hops, memory, width
        self.position_encoding, self.noise, self.nonlinear = position_encoding, noise, nonlinear
        self.linear = False
        table_count = 4 if layerwise else hops + 1
        # One row per word, then one per age. `carry` is H; both names are model-file keys.
        self.tables = nn.Parameter(0.1 * torch.randn(vocabulary + memory, table_count, restarts, size))
        self.carry = nn.Parameter(0.1 * torch.randn(size, 1, restarts, size)) if layerwise else None

    def forward(
        self,
        facts: Tensor,  # (batch, facts, words), oldest first; word 0 is padding
        lengths: Tensor,  # (batch,), the number of facts, at most `memory`
        question: Tensor,  # (batch, words)
    ) -> tuple[Tensor, Tensor]:
        """Return logits (batch, restarts, vocabulary) and attention (batch, restarts, hops, facts).

        Raises:
            ValueError: There are more facts than memory slots.
        """
        if facts.shape[1] > self.memory:
            raise ValueError(f"{facts.shape[1]} facts do not fit a memory of {self.memory}. Pass the latest.")
        # A sentence embedding is linear in its words, so facts are never embedded: each hop scores the
        # features, and combines the scores through bags of features shared by all restarts and hops.
        fact_bags, question_bag, embeddings = self._build_features(facts, lengths, question)
        tables = embeddings.permute(1, 2, 0, 3).unbind()  # each (restarts, features, size)
        u, attention = question_bag @ tables[0], []  # (restarts, batch, size)
        for hop in range(self.hops):
            A, C = tables[hop : hop + 2] if self.carry is None else tables[1:3]
            p = torch.bmm(torch.bmm(u, A.mT).transpose(0, 1), fact_bags.mT)  # (batch, restarts, memory)
            p = p if self.linear else p.softmax(-1)
            u = u if self.carry is None else torch.bmm(u, self.carry[:, 0].transpose(0, 1))
            u = torch.baddbmm(u, torch.bmm(p, fact_bags).transpose(0, 1), C)
            u = u.relu() if self.nonlinear else u
            attention.append(p)
        logits = torch.bmm(u, self.tables[: self.vocabulary, -1].permute(1, 2, 0))
        return logits.transpose(0, 1), torch.stack(attention, 2)[..., : facts.shape[1]]

    def _build_features(self, facts: Tensor, lengths: Tensor, question: Tensor) -> tuple[Tensor, ...]:
        """Return the feature bags of the slots and of the question, and the features' embeddings.

        The position encoding has rank 2, `l_kj = 1 + slope_k * position_j`, so each word in the batch has
        two features: its count and the sum of its positions. The age features follow those.
        """
        size, padded_width = self.tables.shape[-1], self.width + 1
        dtype, device = self.tables.dtype, self.tables.device
        counts = torch.bincount(torch.cat([facts.flatten(), question.flatten()]), minlength=self.vocabulary)
        word_ids, columns = counts.nonzero()[:, 0], (counts > 0).cumsum(0) - 1
        slots = torch.arange(self.memory, device=device)
        rows = torch.cat([word_ids] * (1 + self.position_encoding) + [self.vocabulary + slots])

        def build_bags(sentences: Tensor, count: int) -> Tensor:  # (batch, count, features)
            bags = self.tables.new_zeros(len(sentences), count, len(rows))
            offsets = torch.arange(0, bags.numel(), len(rows), device=device).view(-1, count, 1)
            index = (offsets[:, : sentences.shape[1]] + columns.take(sentences)).flatten()
            mask, flat = (sentences > 0).to(dtype), bags.view(-1)  # A 1-D scatter is much faster.
            flat.scatter_add_(0, index, mask.flatten())
            if self.position_encoding:
                j = torch.arange(sentences.shape[-1]).clamp(max=self.width - 1).to(device, dtype)
                positions = mask * ((j - self.width / 2) / padded_width)
                flat[len(word_ids) :].scatter_add_(0, index, positions.flatten())
            return bags

        fact_bags, question_bag = build_bags(facts, self.memory), build_bags(question[:, None], 1)[:, 0]
        ages, is_filled = (lengths[:, None] - 1 - slots).relu(), slots < lengths[:, None]
        ages = self._sample_ages(lengths).gather(1, ages) if self.training and self.noise else ages
        fact_bags[..., -self.memory :].scatter_(-1, ages[..., None], is_filled.to(dtype)[..., None])

        embeddings = self.tables.index_select(0, rows)
        if self.position_encoding:
            slope = torch.linspace(-2, 2, size, dtype=dtype, device=device) * ((size - 1) / size)
            scale = self.tables.new_ones(len(rows), 1, 1, size)
            scale[len(word_ids) : -self.memory] = slope
            scale[-self.memory :] = 1 + slope * (self.width / 2 / padded_width)
            embeddings = embeddings * scale
        return fact_bags, question_bag, embeddings

    def _sample_ages(self, lengths: Tensor) -> Tensor:  # (batch, more than memory)
        """Sample increasing ages for each story, latest fact first, from a range extended by `noise`."""
        lengths, sample_count = lengths[:, None], self.memory + int(self.noise * self.memory) + 2
        samples = torch.rand(len(lengths), sample_count, device=lengths.device)
        gap_counts, keys = (samples[:, :1] * ((self.noise * lengths).ceil() + 1)).floor(), samples[:, 1:]
        keys = keys + (torch.arange(keys.shape[1], device=keys.device) >= lengths + gap_counts)
        is_skipped = keys > keys.sort().values.gather(1, (lengths - 1).relu())
        return is_skipped.argsort(stable=True).clamp(max=self.memory - 1)
