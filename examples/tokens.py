"""Capsules over token embeddings of varying length, with a mask."""

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from capsnet import nn
from capsnet.ops import squash

PADDING, TOPICS, VOCABULARY = 0, 3, 50


class TopicCapsules(torch.nn.Module):
    """Every token is a child. All share one set of matrices, so a text may have any length."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = torch.nn.Embedding(VOCABULARY, 16)
        self.topics = nn.CapsuleLinear(None, 16, TOPICS, 8, shared=True)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.topics(squash(self.embedding(tokens)), mask=tokens != PADDING).norm(dim=-1)


def texts(count: int) -> tuple[Tensor, Tensor]:
    """Padded texts of 3 to 11 tokens. One token, anywhere in a text, gives its topic away."""
    topics = torch.randint(TOPICS, (count,))
    rows = [torch.randint(TOPICS + 1, VOCABULARY, (length,)) for length in torch.randint(3, 12, (count,)).tolist()]
    for row, topic in zip(rows, topics, strict=True):
        row[torch.randint(len(row), ())] = topic + 1
    return pad_sequence(rows, batch_first=True, padding_value=PADDING), topics


torch.manual_seed(0)
model = TopicCapsules()
optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
for _ in range(100):
    tokens, topics = texts(64)
    optimizer.zero_grad()
    nn.margin_loss(model(tokens), topics).backward()
    optimizer.step()

tokens, topics = texts(500)
accuracy = float((model(tokens).argmax(1) == topics).float().mean())
print(f"test accuracy {accuracy:.1%}")
