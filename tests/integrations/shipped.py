"""The models of test_shipping.py. As a script, it prints the scores of saved ones, and cannot import emapytree."""

import json
import sys

import lightning.pytorch as pl
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

GPT = "distilbert/distilgpt2"
TEXT = "The mean of the weights is better."


def digits():
    images, labels = load_digits(return_X_y=True)
    return torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)


def loaders():
    images, labels = digits()
    training = DataLoader(TensorDataset(images[:1200], labels[:1200]), 20)
    return training, DataLoader(TensorDataset(images[-500:], labels[-500:]), 500)


class Classifier(pl.LightningModule):
    def __init__(self, folder=None):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
        self.folder, self.history = folder, []

    def training_step(self, batch, index):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch, index):
        self.log("loss", self.training_step(batch, index), sync_dist=True)

    def on_validation_epoch_end(self):
        score = float(self.trainer.callback_metrics["loss"])
        if self.trainer.is_global_zero and not self.trainer.sanity_checking:
            self.history.append(score)
            (self.folder / "history.json").write_text(json.dumps(self.history))
            torch.save({"state_dict": self.state_dict()}, self.folder / "validated.ckpt")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.2)


def score_classifier(path):
    model = Classifier()
    model.load_state_dict(torch.load(path, weights_only=True)["state_dict"])
    return model.training_step([values[-500:] for values in digits()], 0).item()


def score_gpt(path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    ids = AutoTokenizer.from_pretrained(GPT)(TEXT, return_tensors="pt").input_ids
    return AutoModelForCausalLM.from_pretrained(path)(ids, labels=ids).loss.item()


if __name__ == "__main__":
    sys.modules["emapytree"] = None
    kind, *paths = sys.argv[1:]
    print(json.dumps(list(map(score_gpt if kind == "gpt" else score_classifier, paths))))
