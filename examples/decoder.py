"""An attention decoder that learns to copy a sequence: one step for teacher forcing and greedy decoding."""

import torch
from torch import Tensor, nn

import gatework as gw

START = 0


class Seq2Seq(nn.Module):
    def __init__(self, vocabulary_size: int, hidden_size: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary_size, hidden_size)
        self.encoder = gw.GRU(hidden_size, hidden_size)
        self.cell = nn.GRUCell(2 * hidden_size, hidden_size)
        self.output = nn.Linear(hidden_size, vocabulary_size)

    def step(self, token: Tensor, h: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        weights = (memory @ h[:, :, None]).softmax(1)  # (batch, positions, 1)
        h = self.cell(torch.cat([self.embedding(token), (weights * memory).sum(1)], 1), h)
        return self.output(h), h

    def encode(self, source: Tensor) -> tuple[Tensor, Tensor]:
        memory, h = self.encoder(self.embedding(source))
        return h[0], memory.transpose(0, 1)

    def forward(self, source: Tensor, previous_tokens: Tensor) -> Tensor:  # (steps, batch) each
        h, memory = self.encode(source)
        return gw.scan(self.step, previous_tokens, h, context=memory)[0]

    def decode(self, source: Tensor) -> Tensor:
        def step_greedy(_: None, state: tuple[Tensor, Tensor], memory: Tensor) -> tuple:
            logits, h = self.step(*state, memory)
            token = logits.argmax(1)
            return token, (token, h)

        (step_count, batch_size), (h, memory) = source.shape, self.encode(source)
        state = torch.full((batch_size,), START), h
        return gw.scan(step_greedy, None, state, context=memory, lengths=[step_count] * batch_size)[0]


if __name__ == "__main__":
    torch.manual_seed(0)
    model = Seq2Seq(vocabulary_size=6, hidden_size=32)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(250):
        source = torch.randint(1, 6, (4, 32))
        logits = model(source, torch.cat([torch.full_like(source[:1], START), source[:-1]]))
        optimizer.zero_grad()
        nn.functional.cross_entropy(logits.flatten(0, 1), source.flatten()).backward()
        optimizer.step()
    source = torch.randint(1, 6, (4, 256))
    with torch.no_grad():
        print(f"greedy decoding accuracy: {(model.decode(source) == source).float().mean():.2f}")
