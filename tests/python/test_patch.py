"""A patched model computes what the stock one does, or is left alone."""

import collections
import copy
import inspect
import pickle
import weakref

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM, Gemma3Config
from transformers.models.llama import modeling_llama

import eaves
from eaves._native import operations
from eaves.transformers import patch, unpatch
from tiny_models import LAYERS, OPTIONS, assert_alike, assert_same_step, batch, pair, step, tiny

# For each layer: its norms, gates, rotations and Linears.
PROMISED = {
    "llama": (2, 1, 1, 7),
    "mistral": (2, 1, 1, 7),
    "qwen2": (2, 1, 1, 7),
    "qwen3": (4, 1, 1, 7),
    "gemma2": (4, 1, 1, 7),
    "gemma3_text": (6, 1, 1, 7),
    "phi3": (2, 1, 1, 4),
    "gpt2": (2, 0, 0, 0),
}


@pytest.fixture
def calls(monkeypatch):
    """How often each of eaves' operations has run."""
    counts = collections.Counter()

    def counted(name, real):
        def call(*arguments):
            result = real(*arguments)
            counts[name] += result is not NotImplemented
            return result

        return call

    for name, real in list(operations.items()):
        monkeypatch.setitem(operations, name, counted(name, real))
    return counts


@pytest.mark.parametrize("family", PROMISED)
def test_every_part_of_a_promised_family_is_replaced_and_runs(family, calls):
    norms, gates, ropes, linears = (LAYERS * count for count in PROMISED[family])
    model = tiny(family)
    assert patch(model) == dict(norm=norms + 1, gate=gates, rope=ropes, loss=1, linear=linears + 1)
    calls.clear()
    assert model(**batch()).logits is None
    assert calls["rms_norm"] + calls["layer_norm"] == norms + 1
    assert (calls["swiglu"] + calls["geglu"], calls["rope"], calls["cross_entropy"], calls["linear"]) == (
        gates,
        ropes,
        1,
        0,
    )
    with torch.no_grad():
        model(torch.tensor([[3, 4]]))
    assert calls["linear"] == linears + 1


@pytest.mark.parametrize("family", OPTIONS)
def test_the_loss_the_logits_and_the_gradients_match(family, torch_place):
    stock, patched = (model.to(torch_place.device) for model in pair(family))
    assert_same_step(stock, patched)
    assert assert_same_step(stock.eval(), patched.eval()).logits is not None


def test_gemma3_with_an_image():
    vision = dict(
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=1,
        num_attention_heads=2,
        image_size=8,
        patch_size=4,
    )
    config = Gemma3Config(
        text_config=tiny("gemma3_text").config, vision_config=vision, mm_tokens_per_image=1, image_token_index=2
    )
    stock = AutoModelForCausalLM.from_config(config).train()
    nn.init.normal_(stock.model.multi_modal_projector.mm_input_projection_weight)
    patched = copy.deepcopy(stock)
    counts = patch(patched)
    assert (counts["gate"], counts["rope"], counts["loss"]) == (LAYERS, LAYERS, 1)
    assert counts["norm"] == sum("Norm" in type(module).__name__ for module in stock.modules())
    tokens = batch()["input_ids"].index_fill(1, torch.tensor([1]), 2)
    image = dict(input_ids=tokens, token_type_ids=(tokens == 2).long(), pixel_values=torch.randn(2, 3, 8, 8))
    assert assert_same_step(stock, patched, **image).logits is None


@pytest.mark.parametrize("family", ["qwen3", "gemma2", "gpt2", "olmo2"])
@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("autocast", [False, True])
def test_narrow_types_come_out_as_stock(family, weights, autocast, torch_place):
    models = [model.to(torch_place.device, weights) for model in pair(family)]
    types = [], []
    for model, seen in zip(models, types, strict=True):
        for module in model.base_model.modules():
            module.register_forward_hook(
                lambda _, inputs, result, seen=seen: (
                    seen.append(getattr(result, "dtype", None)) if hasattr(_, "weight") else None
                )
            )
    with torch.autocast(models[0].device.type, torch.bfloat16, enabled=autocast):
        assert_same_step(*models, tolerance=0.08)
        assert_same_step(*(model.eval() for model in models), tolerance=0.08)
    assert types[0] == types[1]


@pytest.mark.parametrize("fused_loss", [True, False])
def test_the_options_of_a_call(fused_loss):
    stock, patched = pair("llama", fused_loss)
    tokens, labels = batch().values()
    for options in [
        dict(num_items_in_batch=torch.tensor(37)),
        dict(num_items_in_batch=37),
        dict(shift_labels=labels.flip(1)),
        dict(labels=tokens, ignore_index=int(tokens[0, 3])),
        dict(logits_to_keep=4, labels=labels[:, -4:]),
        dict(attention_mask=(labels >= 0).long(), position_ids=torch.arange(18).view(2, 9)),
        dict(output_hidden_states=True),
    ]:
        assert (assert_same_step(stock, patched, **options).logits is None) == fused_loss
    loss, logits, *_ = assert_same_step(stock, patched, return_dict=False)
    assert (logits is None) == fused_loss
    place = list(inspect.signature(stock.forward).parameters).index("labels")
    assert patched(tokens, *[None] * (place - 1), labels).loss == loss
    for count in (None, 0, torch.tensor(0)):
        assert patched(tokens, labels=torch.full_like(labels, -100), num_items_in_batch=count).loss == 0
    assert patched(tokens).logits is not None


class Clamped(modeling_llama.LlamaRMSNorm):
    def forward(self, x):
        return super().forward(x.clamp(-100, 100))


class EpsOutside(modeling_llama.LlamaRMSNorm):
    def forward(self, x):
        return x / (x.square().mean(-1, keepdim=True).sqrt() + self.variance_epsilon) * self.weight


class Detached(modeling_llama.LlamaRMSNorm):
    def forward(self, x):
        return x * (x.detach().square().mean(-1, keepdim=True) + self.variance_epsilon).rsqrt() * self.weight


class Squared(modeling_llama.LlamaRMSNorm):
    def forward(self, x):
        return super().forward(x) * self.weight


class Swapped(modeling_llama.LlamaMLP):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.up_proj(x)) * self.gate_proj(x))


class Dropping(modeling_llama.LlamaMLP):
    def forward(self, x):
        return nn.functional.dropout(super().forward(x), 0.1, self.training)


class UnevenAngles(modeling_llama.LlamaRotaryEmbedding):
    def forward(self, x, position_ids):
        return tuple(table.sort().values for table in super().forward(x, position_ids))


@pytest.mark.parametrize(
    ("name", "impostor", "kind", "left"),
    [
        *[("norm", impostor, "norm", 2 * LAYERS) for impostor in (Clamped, EpsOutside, Detached, Squared)],
        *[("layers.0.mlp", impostor, "gate", LAYERS - 1) for impostor in (Swapped, Dropping)],
        ("rotary_emb", UnevenAngles, "rope", 0),
    ],
)
def test_what_only_looks_the_same_is_left_alone(name, impostor, kind, left):
    stock = tiny("llama").eval()
    stock.model.norm.weight.data.fill_(1)
    stock.model.get_submodule(name).__class__ = impostor
    patched = copy.deepcopy(stock)
    assert patch(patched)[kind] == left
    assert_same_step(stock.train(), patched.train())


class WithZLoss(modeling_llama.LlamaForCausalLM):
    def forward(self, input_ids, labels=None):
        logits = 2 * self.lm_head(self.model(input_ids)[0])
        logits[..., 0] = -1
        loss = self.loss_function(logits, labels, logits.shape[-1])
        return loss + torch.logsumexp(logits - 1, -1).square().mean(), logits


class Inheriting(modeling_llama.LlamaForCausalLM):
    def forward(self, input_ids, labels=None):
        self.last_output = super().forward(input_ids, labels=labels)
        return self.last_output.loss * self.loss_function(
            self.last_output.logits + 1, labels, self.vocab_size
        ), None


@pytest.mark.parametrize("kind", [WithZLoss, Inheriting])
def test_a_forward_that_uses_the_logits_gets_them(kind):
    stock = tiny("llama")
    stock.__class__ = kind
    patched = copy.deepcopy(stock)
    assert patch(patched)["loss"] == 1
    assert_same_step(stock, patched)


def double_output(module):
    module.register_forward_hook(lambda _, inputs, result: 2 * result)


CHANGES = {
    "head hook": lambda model: double_output(model.lm_head),
    "head backward hook": lambda model: model.lm_head.register_full_backward_hook(
        lambda _, found, __: (2 * found[0],)
    ),
    "norm hook": lambda model: double_output(model.model.norm),
    "activation hook": lambda model: double_output(model.model.layers[0].mlp.act_fn),
    "projection hook": lambda model: double_output(model.model.layers[0].mlp.up_proj),
    "angles hook": lambda model: model.model.rotary_emb.register_forward_hook(
        lambda _, inputs, tables: tables[0][..., 0].mul_(2).sum().item() and None
    ),
    "activation": lambda model: setattr(model.model.layers[0].mlp, "act_fn", nn.ReLU()),
    "eps": lambda model: setattr(model.model.norm, "variance_epsilon", 0.5),
    "head": lambda model: setattr(model, "lm_head", nn.Sequential(model.lm_head, nn.Tanh())),
    "loss": lambda model: setattr(model, "loss_function", lambda logits, **_: logits.square().mean()),
    "vocabulary": lambda model: model.resize_token_embeddings(80, mean_resizing=False),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("later", [False, True])
def test_hooks_and_changes_are_honoured(change, later):
    stock = tiny("llama")
    patched = copy.deepcopy(stock)
    if later:
        patch(patched)
    for model in (stock, patched):
        torch.manual_seed(2)
        CHANGES[change](model)
    if not later:
        patch(patched)
    assert_same_step(stock, patched)


def test_a_global_that_changes_later_is_honoured(monkeypatch):
    stock, patched = pair("llama")
    assert_same_step(stock, patched)
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", lambda q, k, cos, sin: (q, k))
    assert_same_step(stock, patched)


def test_nothing_else_changes(calls):
    other, model = tiny("llama"), tiny("llama")
    owners = [modeling_llama, *{type(module) for module in model.modules()}]
    before = [dict(vars(owner)) for owner in owners], torch.get_rng_state(), repr(model), model.state_dict()
    with torch.inference_mode(), torch.autocast("cpu"):
        assert all(patch(model).values())
    assert [dict(vars(owner)) for owner in owners] == before[0]
    assert torch.equal(torch.get_rng_state(), before[1])
    assert repr(model) == before[2]
    assert [(name, x.data_ptr()) for name, x in model.state_dict().items()] == [
        (name, x.data_ptr()) for name, x in before[3].items()
    ]
    for ours, theirs in zip(model.modules(), other.modules(), strict=True):
        assert type(ours) is type(theirs)
        assert inspect.signature(ours.forward) == inspect.signature(theirs.forward)
    calls.clear()
    step(other)
    assert not calls


def test_patching_twice_and_unpatching(calls):
    stock = tiny("qwen3")
    model = copy.deepcopy(stock)
    assert patch(model) == patch(model, fused_loss=False)
    assert assert_same_step(stock, model).logits is not None
    unpatch(model)
    unpatch(model)
    assert [{*vars(module)} for module in model.modules()] == [{*vars(module)} for module in stock.modules()]
    calls.clear()
    assert_same_step(stock, model, tolerance=0)
    assert not calls


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))], ids=["deepcopy", "pickle"]
)
def test_a_copy_is_patched_and_its_own(duplicate):
    stock, patched = pair("gemma3_text")
    with torch.no_grad():
        patched(**batch())
    twin = duplicate(patched)
    for parameter in patched.parameters():
        parameter.data.zero_()
    assert assert_same_step(stock, twin).logits is None


def test_a_replica_for_data_parallel_uses_its_own_weights():
    norm = pair("llama")[1].model.norm
    replica = norm._replicate_for_data_parallel()
    replica.weight = 2 * norm.weight
    x = torch.randn(3, 32)
    assert_alike([replica(x)], [2 * norm(x)])


def test_a_gates_product_is_not_kept_for_the_backward_pass():
    stock, patched = (model.model.layers[0].mlp for model in pair("llama"))
    real, products = patched.forward.multiply, []

    def multiply(gate, up):
        products.append(weakref.ref((product := real(gate, up)).untyped_storage()))
        return product

    patched.forward.multiply = multiply
    x = torch.randn(2, 5, 32, requires_grad=True)
    results = [mlp(x).square().sum() for mlp in (stock, patched)]
    assert [product() for product in products] == [None]
    slopes = [
        torch.autograd.grad(y, mlp.down_proj.weight, create_graph=True)[0]
        for y, mlp in zip(results, (stock, patched), strict=True)
    ]
    assert_alike(*([slope, *torch.autograd.grad(slope.square().sum(), x)] for slope in slopes))
    result = patched(x).sum()
    with torch.no_grad():
        patched.down_proj.weight.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.backward()


def test_torch_func_runs_the_stock_code():
    def gradients(model):
        def loss(weights):
            return torch.func.functional_call(model, weights, (), batch()).loss

        return list(torch.func.grad(loss)(dict(model.named_parameters())).values())

    assert_alike(*map(gradients, pair("llama")), tolerance=0)


def test_it_saves_as_a_stock_model(tmp_path):
    stock, patched = pair("llama")
    patched.save_pretrained(tmp_path)
    assert_same_step(stock, AutoModelForCausalLM.from_pretrained(tmp_path).train(), tolerance=0)


def test_a_model_may_be_patched_before_it_has_weights():
    model = tiny("gemma3_text")
    assert patch(copy.deepcopy(model).to("meta")) == patch(model)


def test_a_model_with_nothing_to_replace_is_refused():
    with pytest.raises(ValueError, match="patch: model must"):
        patch(nn.Sequential(nn.Conv1d(2, 2, 1), nn.GroupNorm(1, 2), nn.BatchNorm1d(2)))
    with pytest.raises(TypeError, match="patch: model must"):
        eaves.transformers.patch("gpt2")
