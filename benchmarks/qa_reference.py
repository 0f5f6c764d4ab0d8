"""A direct implementation of the memory network and its SGD step: one restart, every word embedded.

It is the baseline of benchmarks.qa_speed, and the tests' reference for MemoryNetwork.
"""

import torch
import torch.nn.functional as F


def compute_reference_outputs(
    tables, facts, lengths, question, *, memory, width, hops, carry=None, **options
):
    """Return logits and attention. `tables` are (vocabulary + memory, size), with the ages' rows last."""
    size, vocabulary, J = tables[0].shape[1], len(tables[0]) - memory, width + 1
    j, k = torch.arange(1, J + 1)[:, None], torch.arange(1, size + 1).to(tables[0].dtype)
    encoding = 1 + 4 * (k - (size + 1) / 2) * (j - (J + 1) / 2) / (size * J)
    if not options.get("position_encoding", True):
        encoding = torch.ones_like(encoding)
    age = lengths[:, None] - torch.arange(1, memory + 1)
    facts = F.pad(facts, (0, width - facts.shape[2], 0, memory - facts.shape[1]))
    facts = torch.cat([facts, torch.where(age >= 0, vocabulary + age, 0)[..., None]], 2)

    def embed_sentences(words, table):
        table = torch.cat([torch.zeros_like(table[:1]), table[1:]])
        return (F.embedding(words, table) * encoding[: words.shape[-1]]).sum(-2)

    if carry is None:
        stories = [embed_sentences(facts, table) for table in tables]
        pairs = list(zip(stories, stories[1:]))
    else:
        pairs = [(embed_sentences(facts, tables[1]), embed_sentences(facts, tables[2]))] * hops
    u, attention = embed_sentences(question, tables[0]), []
    for m, c in pairs:
        p = (m * u[:, None]).sum(-1)
        p = p if options.get("linear") else p.softmax(-1)
        u = (u if carry is None else u @ carry) + (p[..., None] * c).sum(1)
        u = u.relu() if options.get("nonlinear") else u
        attention.append(p)
    return u @ tables[-1][:vocabulary].T, torch.stack(attention, 1)


def run_reference_step(tables, batch, learning_rate, **shape):
    logits, _ = compute_reference_outputs(tables, *batch[:3], **shape)
    gradients = torch.autograd.grad(F.cross_entropy(logits, batch.answer, reduction="sum"), tables)
    with torch.no_grad():
        for table, gradient in zip(tables, gradients):
            norm = torch.linalg.matrix_norm(gradient, 2) if gradient.norm() > 40 else 40
            table -= learning_rate * min(1, 40 / norm) * gradient
