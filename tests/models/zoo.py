"""Other people's models, tiny and built offline. Each entry gives a model and the arguments of its forward."""

import types

import diffusers
import numpy as np
import peft
import torch
import transformers
from accelerate import Accelerator, hooks
from diffusers.hooks import HookRegistry, ModelHook
from torch import nn
from torch.ao import quantization
from torch.nn.utils import parametrizations, prune
from torch.utils._pytree import tree_leaves

IDS = torch.arange(3, 11).reshape(1, 8)
TEXT = {"vocab_size": 32, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
BLOCK = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
DECODER = {**TEXT, **BLOCK, "num_key_value_heads": 2}
SEQ2SEQ = {
    "d_model": 16,
    **{
        f"{side}_{k}": v
        for side in ("encoder", "decoder")
        for k, v in [("layers", 1), ("attention_heads", 2), ("ffn_dim", 16)]
    },
}
VISION = {**BLOCK, "image_size": 16, "patch_size": 8}
AUDIO = {
    **BLOCK,
    "conv_dim": (8, 8),
    "conv_stride": (4, 2),
    "conv_kernel": (4, 2),
    "num_conv_pos_embeddings": 4,
    "num_conv_pos_embedding_groups": 2,
    "mask_time_length": 2,
}


def wave(*shape):
    return torch.linspace(0, 50, torch.Size(shape).numel()).sin().reshape(shape)


WORDS, TRANSLATION = {"input_ids": IDS}, {"input_ids": IDS, "decoder_input_ids": IDS}
PIXELS, SOUND = {"pixel_values": wave(2, 3, 16, 16)}, {"input_values": wave(1, 200)}


def hugging_face(name, inputs, **config):
    kind = getattr(transformers, name)
    return lambda: (kind(kind.config_class(**config)), inputs)


def diffusion(name, inputs, **config):
    return lambda: (getattr(diffusers, name)(**config), inputs)


TRANSFORMERS = {
    "gpt2": hugging_face("GPT2LMHeadModel", WORDS, **TEXT, n_embd=16, n_layer=1, n_head=2),
    "bert": hugging_face("BertForMaskedLM", WORDS, **TEXT, **BLOCK),
    "albert": hugging_face("AlbertModel", WORDS, **TEXT, **BLOCK, embedding_size=8),
    "deberta": hugging_face("DebertaV2Model", WORDS, **TEXT, **BLOCK),
    "llama": hugging_face("LlamaForCausalLM", WORDS, **DECODER),
    "gemma2": hugging_face("Gemma2ForCausalLM", WORDS, **DECODER, head_dim=8),
    "mixtral": hugging_face("MixtralForCausalLM", WORDS, **DECODER, num_local_experts=2),
    "neox": hugging_face("GPTNeoXForCausalLM", WORDS, **TEXT, **BLOCK),
    "mamba": hugging_face("MambaForCausalLM", WORDS, **TEXT, hidden_size=8, num_hidden_layers=1, state_size=2),
    "rwkv": hugging_face("RwkvForCausalLM", WORDS, **TEXT, hidden_size=8, num_hidden_layers=2, rescale_every=1),
    "xglm": hugging_face("XGLMForCausalLM", WORDS, **TEXT, d_model=16, num_layers=1, attention_heads=2, ffn_dim=16),
    "t5": hugging_face(
        "T5ForConditionalGeneration", TRANSLATION, **TEXT, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2
    ),
    "bart": hugging_face("BartForConditionalGeneration", TRANSLATION, **TEXT, **SEQ2SEQ),
    "vit": hugging_face("ViTModel", PIXELS, **VISION),
    "dinov2": hugging_face("Dinov2Model", PIXELS, **VISION),
    "beit": hugging_face("BeitModel", PIXELS, **VISION, use_relative_position_bias=True),
    "swin": hugging_face("SwinModel", PIXELS, image_size=16, embed_dim=8, depths=[2], num_heads=[2], window_size=2),
    "resnet": hugging_face("ResNetModel", PIXELS, embedding_size=4, hidden_sizes=[8], depths=[1]),
    "convnext": hugging_face("ConvNextModel", PIXELS, num_stages=1, hidden_sizes=[8], depths=[1]),
    "levit": hugging_face(
        "LevitModel",
        {"pixel_values": wave(2, 3, 64, 64)},
        image_size=64,
        hidden_sizes=[16] * 3,
        num_attention_heads=[1] * 3,
        depths=[1] * 3,
        key_dim=[8] * 3,
    ),
    "clip": hugging_face("CLIPModel", WORDS | PIXELS, text_config=TEXT | BLOCK, vision_config=VISION, projection_dim=8),
    "wav2vec2": hugging_face("Wav2Vec2Model", SOUND, **AUDIO, layerdrop=0.0),
    "conformer": hugging_face("Wav2Vec2ConformerModel", SOUND, **AUDIO, layerdrop=0.0, conv_depthwise_kernel_size=3),
    "whisper": hugging_face(
        "WhisperModel",
        {"input_features": wave(1, 4, 8), "decoder_input_ids": IDS},
        **TEXT,
        **SEQ2SEQ,
        num_mel_bins=4,
        max_source_positions=4,
        decoder_start_token_id=1,
    ),
}

NOISY = {"sample": wave(1, 3, 8, 8), "timestep": 5}
UNET = {"in_channels": 3, "out_channels": 3, "block_out_channels": (8,), "layers_per_block": 1, "norm_num_groups": 2}
PLAIN_BLOCKS = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
TRANSFORMER = {"num_attention_heads": 2, "attention_head_dim": 4, "in_channels": 3, "num_layers": 1, "sample_size": 8}
DIFFUSERS = {
    "unet": diffusion("UNet2DModel", NOISY, **UNET, **PLAIN_BLOCKS),
    "conditional unet": diffusion(
        "UNet2DConditionModel",
        NOISY | {"encoder_hidden_states": wave(1, 2, 8)},
        **UNET,
        **PLAIN_BLOCKS,
        cross_attention_dim=8,
        attention_head_dim=2,
    ),
    "vae": diffusion("AutoencoderKL", {"sample": NOISY["sample"]}, **UNET),
    "vq": diffusion("VQModel", {"sample": NOISY["sample"]}, **UNET, num_vq_embeddings=4),
    "dit": diffusion(
        "DiTTransformer2DModel",
        {"hidden_states": NOISY["sample"], "timestep": IDS[0, :1], "class_labels": IDS[0, :1]},
        **TRANSFORMER,
    ),
}


def adapted(config, base="llama"):
    def build():
        model, inputs = TRANSFORMERS[base]()
        return peft.get_peft_model(model, config()), inputs

    return build


TARGETS = {"target_modules": ["q_proj", "v_proj"]}
ADAPTERS = {
    "lora": adapted(lambda: peft.LoraConfig(r=2, **TARGETS, modules_to_save=["norm"])),
    "dora": adapted(lambda: peft.LoraConfig(r=2, **TARGETS, use_dora=True)),
    "ia3": adapted(lambda: peft.IA3Config(**TARGETS, feedforward_modules=[])),
    "loha": adapted(lambda: peft.LoHaConfig(r=2, **TARGETS)),
    "vera": adapted(lambda: peft.VeraConfig(r=2, **TARGETS)),
    "prefix": adapted(lambda: peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)),
}


def changed(change):
    def build():
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Linear(4, 2))
        change(model)
        return model, {"input": wave(5, 4)}

    return build


def prepare_qat(model):
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    quantization.prepare_qat(model, inplace=True)


def diffusers_hook():
    model, inputs = DIFFUSERS["unet"]()
    HookRegistry.check_if_exists_or_initialize(model.conv_in).register_hook(ModelHook(), "watch")
    return model, inputs


def checkpointed():
    model, inputs = ADAPTERS["lora"]()
    model.gradient_checkpointing_enable()
    model.enable_input_require_grads()
    return model, inputs


class PaddedEncoder(nn.Module):
    """Takes a mean over all positions. At the padded ones, torch's fast path gives other values than its slow one."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2)
        self.head = nn.Linear(4, 2)

    def forward(self, src, padding):
        return self.head(self.encoder(src, src_key_padding_mask=padding).mean(1))


def padded_encoder(frozen):
    model = PaddedEncoder()
    model.encoder.requires_grad_(not frozen)
    return model, {"src": wave(2, 5, 4), "padding": torch.arange(5) >= torch.tensor([[5], [2]])}


class Positions(nn.Linear):
    """Has a constant that no checkpoint holds, and a cache that it makes anew for a longer input."""

    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("scale", torch.tensor([0.5]), persistent=False)
        self.register_buffer("table", wave(2, 4), persistent=False)

    def forward(self, input):
        if input.shape[0] > self.table.shape[0]:
            self.table = wave(input.shape[0], 4).to(input)
        return super().forward(self.scale * input + self.table[: input.shape[0]])


def patch_forward(model):
    """As TRL's trainers do."""
    original = model.forward
    model.forward = types.MethodType(lambda self, input: 2 * original(input), model)


OTHERS = {
    "weight norm": changed(lambda model: parametrizations.weight_norm(model[0])),
    "old weight norm": changed(lambda model: nn.utils.weight_norm(model[0])),
    "spectral norm": changed(lambda model: parametrizations.spectral_norm(model[0])),
    "old spectral norm": changed(lambda model: nn.utils.spectral_norm(model[0])),
    "orthogonal": changed(lambda model: parametrizations.orthogonal(model[0], orthogonal_map="matrix_exp")),
    "pruned": changed(lambda model: prune.l1_unstructured(model[0], "weight", 0.5)),
    "qat": changed(prepare_qat),
    "lstm": lambda: (nn.LSTM(4, 4), {"input": wave(5, 4)}),
    "encoder": lambda: (nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), {"src": wave(1, 5, 4)}),
    "padded encoder": lambda: padded_encoder(frozen=False),
    "frozen padded encoder": lambda: padded_encoder(frozen=True),
    "non-persistent buffers": lambda: (Positions(), {"input": wave(5, 4)}),
    "patched forward": changed(patch_forward),
    "accelerate's hook": changed(lambda model: hooks.attach_align_device_hook(model, execution_device="cpu")),
    "accelerate's prepare": changed(lambda model: Accelerator(cpu=True).prepare(model)),
    "diffusers' hook": diffusers_hook,
    "gradient checkpointing": checkpointed,
}

ZOO = TRANSFORMERS | DIFFUSERS | ADAPTERS | OTHERS


def build(name, dtype=torch.float32, frozen=False):
    """A model, the same each time, and a function that runs it or any copy of it and gives one tensor."""
    torch.manual_seed(0)
    model, inputs = ZOO[name]()
    parameters = list(model.to(dtype).parameters())
    if frozen and all(parameter.requires_grad for parameter in parameters):
        for parameter in parameters[::2]:
            parameter.requires_grad_(False)
    inputs = {key: x.to(dtype) if is_float(x) else x for key, x in inputs.items()}

    def run(model, convert=lambda x: x):
        output = model(**{key: convert(x) if torch.is_tensor(x) else x for key, x in inputs.items()})
        return next(filter(is_float, tree_leaves(output)))

    return model, run


def is_float(value):
    return torch.is_tensor(value) and value.is_floating_point()


def train(model, run, seed):
    torch.manual_seed(seed)
    np.random.seed(seed)
    model.train()
    model.zero_grad()
    (run(model).float() - 1).square().mean().backward()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter -= 0.02 * parameter.grad.sign()
