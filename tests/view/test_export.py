import copy

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from accelerate import cpu_offload, disk_offload
from diffusers import UNet2DConditionModel
from flax import nnx
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

from helpers import close, copied, net, refused, run, same, shift, started

pytestmark = pytest.mark.filterwarnings("ignore:(?!emapytree)")
TOKENS = torch.arange(8)[None]


def lora(dtype=torch.float32):
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=2)).to(dtype)
    config = LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False)
    return get_peft_model(model, config)


def trained(model, **options):
    ema = started(model, **options)
    shift({path: p for path, p in model.named_parameters() if p.requires_grad})
    ema.update()
    return ema


def test_an_export_shares_nothing():
    model = net()
    model[0].requires_grad_(False)
    model.register_buffer("cache", torch.ones(1), persistent=False)
    ema = trained(model, trainable_only=True)
    live, state, exported = copied(model), copied(ema), ema.export()
    same(exported, ema.weights())
    assert [p.requires_grad for p in exported.parameters()] == [p.requires_grad for p in model.parameters()]
    assert not exported.training and model.training
    shift(exported)
    exported.cache += 1
    same(model, live)
    same(ema, state)
    before = copied(exported)
    run(ema, 1)
    same(exported, before)
    assert model.cache == 1


def test_an_export_has_the_python_values_of_now_and_the_digits_of_the_store():
    model = net().bfloat16()
    ema = trained(model)
    ema.ema_pytree[1].eps, model[1].eps = 1.0, 0.5
    exported = ema.export("float32")
    assert exported[1].eps == 0.5
    same(exported, ema.weights(torch.float32))


def test_any_tree_is_exported_in_its_own_types():
    tied = torch.zeros(1)
    tree = {"a": tied, "b": [tied], "array": np.zeros(1), "jax": jnp.zeros(1), "lr": 0.1}
    ema = started(tree)
    exported = ema.export(torch.float16)
    assert exported["a"] is exported["b"][0] and exported["lr"] == 0.1
    assert [str(exported[key].dtype) for key in ("a", "array", "jax")] == ["torch.float16", "float16", "float16"]
    ema.export()["array"] += 1
    assert ema.weights()["array"] == 0


@pytest.mark.parametrize("trainable_only", [False, True])
def test_a_lora_export_merges_and_publishes(trainable_only, tmp_path):
    model = lora()
    ema, before = trained(model, trainable_only=trainable_only), copied(model)
    ema.export().merge_and_unload().save_pretrained(tmp_path)
    same(model, before)
    torch.testing.assert_close(GPT2LMHeadModel.from_pretrained(tmp_path)(TOKENS).logits, ema(TOKENS).logits)


@pytest.mark.parametrize("trainable_only", [False, True])
@pytest.mark.parametrize("method", ["merge_and_unload", "merge_adapter"])
def test_a_merge_of_the_view_is_refused_before_it_writes(trainable_only, method):
    model = lora(torch.bfloat16)
    ema = trained(model, trainable_only=trainable_only)
    live, expected, view = copied(model), ema(TOKENS).logits, ema.ema_model
    with refused(ema, RuntimeError, r"cannot be merged.*export\(\)"):
        getattr(view, method)()
    same(model, live)
    assert torch.equal(view(TOKENS).logits, expected) and ema.ema_model is view
    close({"y": copy.deepcopy(view).merge_and_unload()(TOKENS).logits}, {"y": expected}, 0.02)


@pytest.mark.parametrize("trainable_only", [False, True])
def test_a_merge_inside_a_swap_loses_nothing(trainable_only, tmp_path):
    model = lora(torch.bfloat16).eval()
    ema = trained(model, trainable_only=trainable_only)
    before, raw = copied(model), model(TOKENS).logits
    with ema.swapped():
        model.save_pretrained(tmp_path)
        model.merge_adapter()
    same(model, before)
    assert torch.equal(model(TOKENS).logits, raw)
    for unload in ("merge_and_unload", "unload"):
        with pytest.raises(RuntimeError, match=rf"Cannot call {unload}.*export\(\)") as caught, ema.swapped():
            getattr(model, unload)()
        same(caught.value.weights, before)
        same(model, before)
    with ema.swapped():
        merged = [copy.deepcopy(model).merge_and_unload(), ema.export().merge_and_unload()]
    same(*merged)
    assert "lora" not in str(model.merge_and_unload())


@torch.no_grad()
def test_projections_are_fused_only_in_an_export():
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["CrossAttnUpBlock2D"]}
    model = UNet2DConditionModel(block_out_channels=[8], norm_num_groups=4, cross_attention_dim=8, **blocks)
    inputs = torch.randn(1, 4, 4, 4), 3, torch.randn(1, 3, 8)
    ema = started(model)
    shift(model, 0.01)
    ema.update()
    before, expected = copied(model), ema(*inputs).sample
    with pytest.raises(RuntimeError, match=r"cannot be fused.*export\(\)"):
        ema.ema_model.fuse_qkv_projections()
    with pytest.raises(RuntimeError, match=r"fuse_qkv_projections.*export\(\)"), ema.swapped():
        model.fuse_qkv_projections()
    same(model, before)
    for fused in (ema.export(), copy.deepcopy(ema.ema_model)):
        fused.fuse_qkv_projections()
        assert "to_qkv" in str(fused)
        torch.testing.assert_close(fused(*inputs).sample, expected, rtol=1e-4, atol=1e-4)


class Dropping(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.linear, self.norm = nnx.Linear(3, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.dropout(self.norm(self.linear(x)))


@pytest.mark.since("flax", "0.11", "does not register a module as a pytree")
def test_a_flax_view_is_in_eval_mode_and_keeps_the_mode_that_it_is_given():
    model, x = Dropping(), jnp.linspace(-1, 1, 12).reshape(4, 3)
    ema = started(model)
    for _ in range(2):
        model(x)
        model.linear.kernel[...] += 2
        ema.update()
        fresh = Dropping()
        nnx.update(fresh, nnx.state(ema.export()))
        fresh.eval()
        for output in (ema(x), ema(x), ema.export()(x)):
            np.testing.assert_array_equal(output, fresh(x))
    np.testing.assert_allclose(fresh.linear.kernel[...], model.linear.kernel[...] - 1.5, atol=1e-6)
    assert not model.dropout.deterministic and model.dropout.rngs.count[...] == 2
    ema.ema_pytree.train()
    ema.update()
    assert not ema.ema_pytree.dropout.deterministic


def llama(**options):
    sizes = {"vocab_size": 8, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=2, initializer_range=0.5, **options))


@pytest.mark.since("transformers", "5", "loads every model in float32")
def test_a_half_precision_export_computes_what_it_does_once_saved_and_loaded(tmp_path):
    exported, tokens = started(llama()).export("bfloat16"), torch.randint(8, (1, 500))
    exported.save_pretrained(tmp_path)
    assert torch.equal(exported(tokens).logits, LlamaForCausalLM.from_pretrained(tmp_path)(tokens).logits)


def test_a_long_input_to_the_live_model_does_not_stretch_the_views_rotary_embedding():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    model, short = llama(max_position_embeddings=8, rope_parameters=rope), torch.arange(4)[None]
    ema = started(model)
    expected = ema(short).logits
    model(torch.randint(8, (1, 30)))
    ema.update()
    torch.testing.assert_close(ema(short).logits, expected)


class Versioned(nn.Linear):
    """Like torchvision's MNASNet, it refuses a state whose version it is not told."""

    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version") != 2:
            raise ValueError("version should be set to 2")
        super()._load_from_state_dict(state, prefix, metadata, *rest)


@pytest.mark.parametrize("wrap", [lambda model: model, torch.compile, nn.DataParallel])
def test_weights_load_where_a_module_asks_for_its_version(wrap, tmp_path):
    model, fresh = (nn.Sequential(nn.Sequential(Versioned(2, 2))) for _ in range(2))
    ema = trained(wrap(model))
    torch.save(ema.weights(), tmp_path / "weights.pt")
    fresh.load_state_dict(torch.load(tmp_path / "weights.pt", weights_only=True))
    same(fresh, ema.weights())


@pytest.mark.parametrize("offload", [cpu_offload, disk_offload])
def test_the_weights_of_an_offloaded_base_have_their_values(offload, tmp_path):
    model, other = (nn.Sequential(net().requires_grad_(False), nn.Linear(2, 2)).eval() for _ in range(2))
    base, x = copied(model[0]), torch.ones(2, 3)
    offload(model[0], *([tmp_path] if offload is disk_offload else []), execution_device="cpu")
    ema = trained(model, trainable_only=True)
    ema.copy_to(other)
    same(other[0], base)
    same(other, ema.weights())
    for _ in range(2):
        torch.testing.assert_close([ema(x), ema.export()(x)], [other(x)] * 2)
        model(x)


@pytest.mark.parametrize("how", ["model[0].to('meta')", "model[0].weight.untyped_storage().resize_(0)"])
def test_a_shared_leaf_without_values_is_refused_and_the_average_is_not_stranded(how, tmp_path):
    model = net()
    model[0].requires_grad_(False)
    ema = trained(model, trainable_only=True)
    exec(how)
    with pytest.raises(ValueError, match=r"'0\.weight'.*no values.*save\(\)"):
        ema.weights()
    ema.save(tmp_path / "ema.safetensors")
