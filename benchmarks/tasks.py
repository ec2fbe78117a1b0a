"""Five small, real training tasks for outcomes.py.

The digits are scikit-learn's copy of the UCI set of Alpaydin and Kaynak. The text is Python's own reference manual.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pydoc_data.topics import topics

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy, interpolate, mse_loss


@dataclass
class Task:
    build: Callable
    data: Callable  # Gives the training, validation and test sets, each as a tuple of tensors.
    loss: Callable  # Of the model and a batch. In training mode it may augment the batch.
    steps: int
    batch: int
    learning_rate: float


def digits():
    images, labels = map(torch.from_numpy, load_digits(return_X_y=True))
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    return [(images[rows].float() / 16, labels[rows]) for rows in order.split([1000, 297, 500])]


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 256), nn.GELU(), nn.Linear(256, 256), nn.GELU(), nn.Linear(256, outputs))


def classifier_loss(model, images, labels):
    if model.training:
        images = images + 0.2 * torch.randn_like(images)
    return cross_entropy(model(images), labels, label_smoothing=0.05)


def flow_loss(model, images, labels):
    """Flow matching. An evaluation draws 8 noises for each image."""
    clean = 2 * (images if model.training else images.repeat(8, 1)) - 1
    noise, time = torch.randn_like(clean), torch.rand(len(clean), 1)
    return mse_loss(model(torch.cat([noise.lerp(clean, time), time], 1)), clean - noise)


def text(encode=lambda words: list(words.encode("ascii", "ignore"))):
    """Pieces of 33 characters, or of 33 tokens. The three sets come from different chapters."""
    chapters = sorted(set(topics.values()))
    sets = [[c for n, c in enumerate(chapters) if n % 10 in kept] for kept in (range(8), [8], [9])]
    encoded = [torch.tensor(encode(" ".join(" ".join(each).split()))) for each in sets]
    return [(encoded[0].unfold(0, 33, 1),), *((part.unfold(0, 33, 33),) for part in encoded[1:])]


class CharacterModel(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.characters, self.positions = nn.Embedding(128, width), nn.Embedding(32, width)
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True, norm_first=True)
        self.layers = nn.TransformerEncoder(layer, 2, nn.LayerNorm(width), enable_nested_tensor=False)
        self.head = nn.Linear(width, 128)

    def forward(self, ids):
        mask = nn.Transformer.generate_square_subsequent_mask(ids.shape[1])
        return self.head(self.layers(self.characters(ids) + self.positions.weight, mask, is_causal=True))


def text_loss(model, pieces):
    return cross_entropy(model(pieces[:, :-1]).transpose(1, 2), pieces[:, 1:])


def resnet():
    from transformers import ResNetForImageClassification

    options = {"num_labels": 10, "ignore_mismatched_sizes": True}
    return ResNetForImageClassification.from_pretrained("microsoft/resnet-18", **options)


def resnet_loss(model, images, labels):
    pixels = interpolate(2 * images.view(-1, 1, 8, 8) - 1, 32, mode="bilinear").expand(-1, 3, -1, -1)
    return cross_entropy(model(pixels).logits, labels, label_smoothing=0.05)


def gpt():
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")


def gpt_text():
    """To save time, an evaluation takes about 64 pieces, evenly spread over its chapters."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    training, *held_out = text(lambda words: tokenizer(words, verbose=False).input_ids)
    return [training, *((pieces[:: len(pieces) // 64],) for (pieces,) in held_out)]


def gpt_loss(model, pieces):
    return cross_entropy(model(pieces[:, :-1]).logits.flatten(0, 1), pieces[:, 1:].flatten())


TASKS = {
    "classifier": Task(lambda: mlp(64, 10), digits, classifier_loss, steps=3000, batch=32, learning_rate=3e-3),
    "flow": Task(lambda: mlp(65, 64), digits, flow_loss, steps=4000, batch=64, learning_rate=2e-3),
    "text": Task(CharacterModel, text, text_loss, steps=1500, batch=16, learning_rate=3e-3),
    "ResNet-18": Task(resnet, digits, resnet_loss, steps=200, batch=16, learning_rate=3e-4),
    "distilgpt2": Task(gpt, gpt_text, gpt_loss, steps=200, batch=4, learning_rate=5e-5),
}
