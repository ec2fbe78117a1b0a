"""TRL's trainers replace the model's forward with a function that closes over the old one."""

import re
from unittest import mock

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoModelForCausalLM,
    DefaultFlowCallback,
    LlamaConfig,
    PreTrainedTokenizerFast,
    TrainerCallback,
)
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from emapytree.huggingface import EMACallback

from helpers import ROOT, Reference, close, copied, same

pytestmark = pytest.mark.filterwarnings("ignore:(?!emapytree)")
WORDS = "<pad> <eos> <unk> the mean of last few weights is better worse".split()  # noqa: SIM905
PROMPT = torch.tensor([[3, 4, 5]])
GREEDY = {"max_new_tokens": 5, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
TRAINERS = {
    "sft": (SFTTrainer, SFTConfig, {"text": "the mean of the last few weights is better"}),
    "dpo": (DPOTrainer, DPOConfig, {"prompt": "the mean is", "chosen": " better", "rejected": " worse"}),
}


def tokenizer():
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>", unk_token="<unk>")


def base():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    tokens = {"vocab_size": len(WORDS), "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    return AutoModelForCausalLM.from_config(LlamaConfig(**sizes, **tokens, initializer_range=0.3))


def lora():
    return LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")


def generated(model):
    return torch.stack(model.eval().generate(input_ids=PROMPT, **GREEDY).logits)


@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "autocast"])
@pytest.mark.parametrize("trainable_only", [False, None])
@pytest.mark.parametrize("kind", TRAINERS)
def test_the_average_of_a_lora_run_generates_merges_and_saves(kind, trainable_only, autocast, tmp_path):
    trainer_class, config, example = TRAINERS[kind]
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    arguments = config(str(tmp_path / "run"), max_steps=6, learning_rate=0.05, bf16=autocast, **quiet)
    callback = EMACallback(schedule=0.5, trainable_only=trainable_only)
    options = {"processing_class": tokenizer(), "peft_config": lora(), "callbacks": [callback]}
    trainer = trainer_class(base(), args=arguments, train_dataset=Dataset.from_list([example] * 8), **options)
    trainer.train()
    ema, model = callback.ema, trainer.model
    assert "forward" in vars(model.get_base_model()), "TRL no longer patches the model, so this test shows nothing"
    before = copied(model)

    unpatched = get_peft_model(base(), lora())
    unpatched.load_state_dict(ema.weights())
    expected = generated(unpatched)
    torch.testing.assert_close(ema(input_ids=PROMPT).logits, unpatched(input_ids=PROMPT).logits)
    torch.testing.assert_close(generated(ema.ema_model), expected)
    merged = ema.export().merge_and_unload()
    merged.save_pretrained(tmp_path / "merged")
    for each in (merged, AutoModelForCausalLM.from_pretrained(tmp_path / "merged")):
        torch.testing.assert_close(generated(each), expected, rtol=1e-4, atol=1e-4)

    same(model, before)
    same(model, ema.weights())
    with callback.paused():
        unpatched.load_state_dict(model.state_dict())
    assert not torch.allclose(generated(unpatched)[0], expected[0], atol=1e-3)


def test_the_recipe_for_a_reference_policy_makes_it_trail_the_policy(tmp_path):
    class Recorder(TrainerCallback, Reference):
        def on_step_end(self, args, state, control, model, **kwargs):
            self.update(model)

    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no", "bf16": False}
    given = {"model": base(), "ref_model": base(), "tokenizer": tokenizer()}
    given["args"] = DPOConfig(str(tmp_path), max_steps=6, learning_rate=0.05, **quiet)
    given["pairs"] = Dataset.from_list([TRAINERS["dpo"][2]] * 8)
    (recipe,) = re.findall(r"^```py\n(.*?)^```", (ROOT / "docs" / "recipes.md").read_text(), re.DOTALL | re.MULTILINE)
    reference = Recorder(0.99)
    with mock.patch("transformers.trainer.DEFAULT_CALLBACKS", [DefaultFlowCallback, reference]):
        exec(recipe, given)
    assert given["trainer"].ref_model is given["ref_model"] and reference.count == 6
    close(given["ref_model"], reference.values)
    assert not torch.allclose(given["ref_model"].lm_head.weight, base().lm_head.weight)
