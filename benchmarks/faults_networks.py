"""Small untrained networks of the kinds that people deploy, for `faults.py` to damage."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

WIDTH, WORDS, POSITIONS = 32, 100, 2048


def conv(inputs: int, outputs: int, size: int = 3, stride: int = 1, groups: int = 1) -> nn.Conv2d:
    """Return a convolution that keeps the scale of its input, as in a trained network."""
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups)
    nn.init.kaiming_normal_(layer.weight)
    return layer


def backbone() -> nn.Module:
    """Return layers that give sixteen channels at a quarter of the image's size."""
    return nn.Sequential(conv(3, 8, stride=2), nn.SiLU(), conv(8, 16, stride=2), nn.SiLU())


def mlp(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, outputs))


def centres(features: Tensor) -> Tensor:
    """Return the x and y of each cell of a feature map, as [2, cells]."""
    rows, columns = (torch.arange(size) + 0.5 for size in features.shape[2:])
    return torch.stack(torch.meshgrid(columns, rows, indexing="xy")).flatten(1)


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def heads(self, x: Tensor) -> Tensor:
        return x.reshape(x.shape[0], x.shape[1], 4, WIDTH // 4).transpose(1, 2)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, allowed: Tensor | None) -> Tensor:
        scores = query @ key.transpose(2, 3)
        scores = scores if allowed is None else scores.masked_fill(~allowed, -1e9)
        return self.out((scores.softmax(-1) @ value).transpose(1, 2).flatten(2))

    def forward(self, x: Tensor, memory: Tensor, allowed: Tensor | None = None) -> Tensor:
        parts = self.query(x), self.key(memory), self.value(memory)
        return self.attend(*map(self.heads, parts), allowed)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention, self.feed = Attention(), mlp(WIDTH, WIDTH)
        self.first, self.second = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, x: Tensor, allowed: Tensor | None = None) -> Tensor:
        x = self.first(x + self.attention(x, x, allowed))
        return self.second(x + self.feed(x))


class ResNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem, self.head = backbone(), nn.Linear(16, 10)
        self.block = nn.Sequential(conv(16, 16), nn.ReLU(), conv(16, 16))

    def forward(self, image: Tensor) -> Tensor:
        x = F.max_pool2d(self.stem(image), 2)
        return self.head(F.relu(x + self.block(x)).mean((2, 3)))


class MobileNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem, self.head = backbone(), nn.Linear(16, 50)
        self.spatial, self.gate = conv(16, 16, groups=16), conv(16, 16, 1)

    def forward(self, image: Tensor) -> Tensor:
        x = F.hardswish(self.spatial(self.stem(image)))
        x = x * self.gate(x.mean((2, 3), keepdim=True)).sigmoid()
        return (4 * self.head(x.amax((2, 3)))).softmax(1)


class UNet(nn.Module):
    def __init__(self, classes: int = 4) -> None:
        super().__init__()
        self.fine, self.coarse = conv(3, 8), backbone()
        self.head = nn.Sequential(conv(24, 8), nn.ReLU(), conv(8, classes, 1))

    def forward(self, image: Tensor) -> Tensor:
        coarse = F.interpolate(self.coarse(image), image.shape[2:], mode="bilinear")
        return self.head(torch.cat([F.relu(self.fine(image)), coarse], 1))


class LabelMap(UNet):
    def forward(self, image: Tensor) -> Tensor:
        logits = F.instance_norm(super().forward(image))
        return (logits + torch.tensor([3.0, 1, 0, -0.5]).reshape(4, 1, 1)).argmax(1)


class DefectMask(UNet):
    def forward(self, image: Tensor) -> Tensor:
        return F.instance_norm(super().forward(image)[:, :1]) > 2.2


class TextDetector(UNet):
    def forward(self, image: Tensor) -> Tensor:
        return (4 * F.instance_norm(super().forward(image)[:, :1]) - 10).sigmoid()


class Yolo(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem, self.box, self.classes = backbone(), conv(16, 4), conv(16, 6)

    def forward(self, image: Tensor) -> Tensor:
        x = self.stem(image)
        near, far = F.softplus(self.box(x)).flatten(2).chunk(2, 1)
        corners = torch.cat([centres(x) - near, centres(x) + far], 1) * 80
        return torch.cat([corners, (3 * self.classes(x).flatten(2) - 6).sigmoid()], 1)


class BestBoxes(Yolo):
    def forward(self, image: Tensor) -> Tensor:
        rows = super().forward(image).transpose(1, 2)
        scores, order = rows[..., 4:].amax(2, keepdim=True).topk(12, 1)
        return torch.cat([rows[..., :4].gather(1, order.expand(-1, -1, 4)), scores], 2)


class Detr(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem, self.project, self.attention = backbone(), conv(16, WIDTH, 1), Attention()
        self.queries = nn.Parameter(torch.randn(1, 10, WIDTH))
        self.block, self.box, self.classes = Block(), mlp(WIDTH, 4), nn.Linear(WIDTH, 8)

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        memory = self.project(self.stem(image)).flatten(2).transpose(1, 2)
        queries = self.queries.expand(image.shape[0], -1, -1)
        x = self.block(queries + 3 * self.attention(queries, memory))
        return self.classes(x), (4 * self.box(x)).sigmoid()


class Keypoints(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem, self.heat = backbone(), conv(16, 5)

    def forward(self, image: Tensor) -> Tensor:
        heat = self.heat(self.stem(image))
        places = (3 * heat.flatten(2)).softmax(2) @ centres(heat).T * 40
        return torch.cat([places, heat.flatten(2).amax(2, keepdim=True).sigmoid()], 2).flatten(1)


class Upscaler(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(conv(3, 8), nn.PReLU(8), conv(8, 12), nn.PixelShuffle(2))

    def forward(self, image: Tensor) -> Tensor:
        return (F.interpolate(image, scale_factor=2.0) + 0.2 * self.body(image)).clamp(0, 1)


class Diffusion(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.time, self.norm = mlp(16, 16), nn.GroupNorm(4, 16)
        self.first, self.last = conv(4, 16), conv(16, 4)

    def forward(self, sample: Tensor, timestep: Tensor) -> Tensor:
        angles = timestep[:, None].float() * 1000 ** (-torch.arange(8) / 8)
        shift = 4 * self.time(torch.cat([angles.sin(), angles.cos()], 1))
        return self.last(F.silu(self.norm(self.first(sample) + shift[..., None, None])))


class Vit(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.patches, self.block = nn.Conv2d(3, WIDTH, 8, 8), Block()
        self.places, self.head = nn.Parameter(torch.randn(16, WIDTH) / 4), nn.Linear(WIDTH, 10)

    def forward(self, image: Tensor) -> Tensor:
        x = self.patches(image).flatten(2).transpose(1, 2) + self.places
        return self.head(self.block(x)[:, 0])


class Bert(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(64, WIDTH)
        self.blocks = nn.ModuleList([Block(), Block()])

    def encode(self, x: Tensor, attention_mask: Tensor) -> Tensor:
        x = x + self.places(torch.arange(x.shape[1]))
        for block in self.blocks:
            x = block(x, attention_mask[:, None, None].bool())
        return x

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return self.encode(self.words(input_ids), attention_mask)


class Embedder(Bert):
    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        weights = attention_mask[..., None].float()
        total = (super().forward(input_ids, attention_mask) * weights).sum(1)
        return F.normalize(total / weights.sum(1).clamp(min=1e-9), dim=1)


class Reranker(Bert):
    def __init__(self) -> None:
        super().__init__()
        self.types, self.head = nn.Embedding(2, WIDTH), mlp(WIDTH, 1)

    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor) -> Tensor:
        x = self.words(input_ids) + self.types(token_type_ids)
        return self.head(self.encode(x, attention_mask)[:, 0])


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.attention = nn.Embedding(WORDS, WIDTH), Attention()
        self.feed, self.head = mlp(WIDTH, WIDTH), nn.Linear(WIDTH, WORDS)

    def project(self, input_ids: Tensor, position_ids: Tensor) -> tuple[Tensor, ...]:
        """Return the embedding, the rotated queries and keys, and the values."""
        x, attention = self.words(input_ids), self.attention
        angles = position_ids[:, None, :, None].float() * 10000 ** (-(torch.arange(8) % 4) / 4)

        def rotated(heads: Tensor) -> Tensor:
            turned = torch.cat([-heads[..., 4:], heads[..., :4]], -1)
            return heads * angles.cos() + turned * angles.sin()

        query, key = (rotated(attention.heads(f(x))) for f in (attention.query, attention.key))
        return x, query, key, attention.heads(attention.value(x))

    def predict(self, x: Tensor, attended: Tensor) -> Tensor:
        x = x + 2 * attended
        x = x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
        return self.head(x + self.feed(x))

    def forward(self, input_ids: Tensor, position_ids: Tensor) -> Tensor:
        x, *parts = self.project(input_ids, position_ids)
        steps = torch.arange(input_ids.shape[1])
        return self.predict(x, self.attention.attend(*parts, steps <= steps[:, None]))


class DecoderStep(Decoder):
    def forward(
        self, input_ids: Tensor, position_ids: Tensor, keys: Tensor, values: Tensor
    ) -> tuple[Tensor, ...]:
        x, query, key, value = self.project(input_ids, position_ids)
        keys, values = torch.cat([keys, key], 2), torch.cat([values, value], 2)
        return self.predict(x, self.attention.attend(query, keys, values, None)), keys, values


class Policy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body, self.moves, self.worth = mlp(24, WIDTH), mlp(WIDTH, 12), nn.Linear(WIDTH, 1)

    def forward(self, state: Tensor, legal: Tensor) -> tuple[Tensor, Tensor]:
        x = (3 * self.body(state)).tanh()
        return self.moves(x).masked_fill(~legal, -1e9), self.worth(x).tanh()


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.head = nn.Embedding(WORDS, 16), nn.Linear(WIDTH, 9)
        self.lstm = nn.LSTM(16, 16, batch_first=True, bidirectional=True)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return self.head(self.lstm(self.words(input_ids) * attention_mask[..., None])[0])


class VoiceDetector(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.frames, self.gru = nn.Conv1d(1, 16, 32, 16), nn.GRU(16, 16, batch_first=True)
        self.head = nn.Linear(16, 1)

    def forward(self, audio: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        x, state = self.gru(4 * self.frames(audio[:, None]).abs().transpose(1, 2), state[None])
        return (6 * self.head(x.mean(1))).sigmoid(), state[0]


class KeywordSpotter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.spectrum = nn.Conv1d(1, 32, 64, 32, bias=False)
        self.mix, self.head = nn.Conv1d(16, 16, 3, padding=1), nn.Linear(16, 12)

    def forward(self, audio: Tensor) -> Tensor:
        real, imaginary = self.spectrum(audio[:, None]).chunk(2, 1)
        power = real.square() + imaginary.square()
        return self.head(F.relu(self.mix((power + 1e-10).log())).mean(2))


class Denoiser(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encode, self.decode = nn.Conv1d(1, 16, 16, 8), nn.ConvTranspose1d(16, 1, 16, 8)
        self.mask = nn.Conv1d(16, 16, 3, padding=2, dilation=2)

    def forward(self, audio: Tensor) -> Tensor:
        level = audio.std(1, keepdim=True) + 1e-8
        x = F.relu(self.encode((audio / level)[:, None]))
        return self.decode(x * self.mask(x).sigmoid())[:, 0] * level


class Transcriber(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.local, self.block = nn.Conv1d(16, WIDTH, 3, padding=1), Block()
        self.head = nn.Linear(WIDTH, 20)

    def forward(self, features: Tensor, lengths: Tensor) -> Tensor:
        valid = torch.arange(features.shape[1]) < lengths[:, None]
        x = self.local((features * valid[..., None]).transpose(1, 2)).transpose(1, 2)
        return (4 * self.head(self.block(x, valid[:, None, None]))).log_softmax(2)


class Recommender(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.items, self.dense, self.top = nn.Embedding(WORDS, 8), mlp(6, 8), mlp(33, 1)

    def forward(self, items: Tensor, counts: Tensor) -> Tensor:
        dense = 4 * self.dense(counts)
        vectors = torch.cat([dense[:, None], self.items(items)], 1)
        pairs = (vectors @ vectors.transpose(1, 2)).flatten(1)
        return (3 * self.top(torch.cat([dense, pairs], 1)) - 2).sigmoid()


class Forecaster(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.mix, self.head = nn.Conv1d(4, 8, 3), mlp(8, 3)

    def forward(self, history: Tensor) -> Tensor:
        x = self.mix(F.pad(history.transpose(1, 2), (2, 0))).tanh()
        return self.head(x[..., -1] + x.mean(2)) * torch.tensor([2000.0, 30, 0.1])


class OffsetLogits(nn.Module):
    """Its logits lie near -100, as GPT-2's do."""

    def __init__(self) -> None:
        super().__init__()
        self.body = mlp(24, 200)

    def forward(self, features: Tensor) -> Tensor:
        return 8 * self.body(features) - 100


class Prices(nn.Module):
    """It gives 31 prices and one rate, which is 2,000 times smaller."""

    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Linear(24, WIDTH), nn.ReLU6(), nn.Linear(WIDTH, 32))
        self.register_buffer("units", torch.tensor([100.0] * 31 + [0.05]))

    def forward(self, features: Tensor) -> Tensor:
        return self.body(4 * features) * self.units


class TwoMasks(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.attention = nn.Embedding(WORDS, WIDTH), Attention()

    def forward(self, input_ids: Tensor, query_mask: Tensor, key_mask: Tensor) -> Tensor:
        x = self.words(input_ids)
        return self.attention(x, x, key_mask[:, None, None] > 0) * query_mask[..., None]


class Hasher(nn.Module):
    def forward(self, ids: Tensor) -> Tensor:
        return (31 * ids + 7 * ids.cumsum(1) + 3) % 1009


class Tracker(nn.Module):
    """It keeps a recurrent state and a running mean from call to call."""

    def __init__(self) -> None:
        super().__init__()
        self.read, self.mix, self.head = nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(32, 8)

    def forward(
        self, x: Tensor, hidden: Tensor, total: Tensor, count: Tensor
    ) -> tuple[Tensor, ...]:
        hidden = (self.read(x) + self.mix(hidden)).tanh()
        total, count = total + hidden.abs(), count + 1
        return self.head(torch.cat([hidden, 4 * total / count], 1)), hidden, total, count


class Speaker(nn.Module):
    """The length of its result is the sum of the durations, so it is built in two parts."""

    def __init__(self) -> None:
        super().__init__()
        self.encode, self.decode = mlp(16, WIDTH), mlp(WIDTH, 8)

    def forward(self, phonemes: Tensor, durations: Tensor) -> Tensor:
        ends = durations.cumsum(1)
        frames = torch.arange(durations.sum())[None, :, None]
        alignment = (frames < ends[:, None]) & (frames >= (ends - durations)[:, None])
        return self.decode(alignment.float() @ self.encode(phonemes))
