"""Recommenders, a forecaster and a graph network."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from networks.common import Attention, Model, network, perceptron, stock

_ROWS, _FIELDS, _BATCH = 20_000, 26, 256


class DeepFm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear, self.factors = nn.Embedding(_ROWS, 1), nn.Embedding(_ROWS, 16)
        self.deep = perceptron(_FIELDS * 16, 400, 400, 1)

    def forward(self, ids: Tensor, values: Tensor) -> Tensor:
        factors = self.factors(ids) * values[:, :, None]
        first = (self.linear(ids) * values[:, :, None]).sum(1)
        second = 0.5 * (factors.sum(1) ** 2 - (factors**2).sum(1)).sum(1, keepdim=True)
        return (first + second + self.deep(factors.flatten(1))).sigmoid()


def deepfm() -> Model:
    inputs = {"ids": torch.randint(_ROWS, (_BATCH, _FIELDS)), "values": torch.rand(_BATCH, _FIELDS)}
    return network(DeepFm(), "click", **inputs)


class DeepAndCross(nn.Module):
    """DCN-v2, with a mixture of experts for two tasks as its deep part."""

    def __init__(self) -> None:
        super().__init__()
        width = _FIELDS * 16 + 13
        self.embedding, self.norm = nn.Embedding(_ROWS, 16), nn.BatchNorm1d(width)
        self.crosses = nn.ModuleList(nn.Linear(width, width) for _ in range(2))
        self.experts = nn.ModuleList(perceptron(width, 256, 128) for _ in range(3))
        self.gates, self.head = nn.Linear(width, 6), nn.Linear(128, 1)

    def forward(self, ids: Tensor, counts: Tensor) -> Tensor:
        first = crossed = self.norm(torch.cat([self.embedding(ids).flatten(1), counts.abs().log1p()], 1))
        for cross in self.crosses:
            crossed = first * cross(crossed) + crossed
        experts = torch.stack([expert(crossed).relu() for expert in self.experts], 1)
        shares = self.gates(crossed).reshape(-1, 2, 3, 1).softmax(2)
        return self.head((shares * experts[:, None]).sum(2)).sigmoid()


def dcn() -> Model:
    inputs = {"ids": torch.randint(_ROWS, (_BATCH, _FIELDS)), "counts": torch.randn(_BATCH, 13)}
    return network(DeepAndCross(), "tasks", **inputs)


class DeepInterest(nn.Module):
    """DIN: a candidate attends to what the user has seen."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(_ROWS, 64)
        self.relevance = perceptron(256, 80, 40, 1, activation=nn.Sigmoid)
        self.head = perceptron(192, 200, 80, 2, activation=nn.PReLU)

    def forward(self, candidate: Tensor, history: Tensor) -> Tensor:
        item, seen = self.embedding(candidate), self.embedding(history)
        query = item[:, None].expand_as(seen)
        scores = self.relevance(torch.cat([query, seen, query - seen, query * seen], 2)) / 8
        interest = (scores.masked_fill(history[:, :, None] == 0, -1e9).softmax(1) * seen).sum(1)
        return self.head(torch.cat([item, interest, item * interest], 1)).softmax(1)


def din() -> Model:
    inputs = {"candidate": torch.randint(_ROWS, (128,)), "history": torch.randint(_ROWS, (128, 50))}
    return network(DeepInterest(), "click", **inputs)


class NextItem(nn.Module):
    """SASRec, which scores every item by cosine similarity."""

    def __init__(self) -> None:
        super().__init__()
        self.items, self.positions = nn.Embedding(_ROWS, 64), nn.Parameter(torch.empty(200, 64))
        self.attention, self.mixer = Attention(64, 2), perceptron(64, 64, 64)
        self.norms = nn.ModuleList(nn.LayerNorm(64) for _ in range(3))

    def forward(self, history: Tensor) -> Tensor:
        present, steps = (history != 0)[:, :, None], torch.arange(200)
        tokens = (self.items(history) * 8 + self.positions) * present
        query = self.norms[0](tokens)
        tokens = self.norms[1](query + self.attention(query, tokens, steps[:, None] >= steps))
        user = self.norms[2]((tokens + self.mixer(tokens)) * present)[:, -1]
        return functional.normalize(user) @ self.items.weight.T / 0.07


def sasrec() -> Model:
    return network(NextItem(), "scores", history=torch.randint(_ROWS, (8, 200)))


def patchtst() -> Model:
    settings = {"context_length": 512, "patch_length": 16, "patch_stride": 16, "prediction_length": 96}
    module = stock("PatchTSTForPrediction", num_input_channels=7, num_hidden_layers=1, **settings)
    return network(module, "prediction_outputs", past_values=torch.randn(8, 512, 7))


class GraphAttention(nn.Module):
    """GAT over a fixed number of sampled neighbours."""

    def __init__(self) -> None:
        super().__init__()
        self.project, self.head = nn.Linear(128, 256), nn.Linear(256, 40)
        self.source, self.target = (nn.Parameter(torch.empty(8, 32)) for _ in range(2))

    def forward(self, nodes: Tensor, neighbours: Tensor) -> Tensor:
        heads = self.project(nodes).reshape(-1, 8, 32)
        scores = (heads * self.source).sum(2)[neighbours] + (heads * self.target).sum(2)[:, None]
        weights = functional.leaky_relu(scores, 0.2).softmax(1)
        gathered = (weights[..., None] * heads[neighbours]).sum(1)
        return self.head(functional.elu(gathered.flatten(1))).log_softmax(1)


def gat() -> Model:
    inputs = {"nodes": torch.randn(1024, 128), "neighbours": torch.randint(1024, (1024, 10))}
    return network(GraphAttention(), "classes", **inputs)
