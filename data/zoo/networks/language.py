"""Text encoders, decoders, state-space models and mixtures of experts."""

from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

from networks.common import TOKENS, Model, image, network, stock, text

VOCABULARY = 2048
_IDS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


class CachedDecoder(nn.Module):
    """A language model whose key-value cache goes in and out as plain tensors."""

    def __init__(self, decoder: nn.Module, layers: int) -> None:
        super().__init__()
        self.decoder = decoder
        self.layers = layers

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, position_ids: Tensor, **past: Tensor
    ) -> dict[str, Tensor]:
        cache = transformers.DynamicCache(
            [(past[f"past_key_{index}"], past[f"past_value_{index}"]) for index in range(self.layers)]
        )
        result = self.decoder(input_ids, attention_mask, position_ids, past_key_values=cache, use_cache=True)
        outputs = {"logits": result.logits}
        for index, layer in enumerate(result.past_key_values.layers):
            outputs[f"present_key_{index}"] = layer.keys
            outputs[f"present_value_{index}"] = layer.values
        return outputs


class RoutedExperts(nn.Module):
    """Each expert runs on the tokens that chose it. The stock loop would trace only the experts in use."""

    def __init__(self, experts: int, width: int, inner_width: int) -> None:
        super().__init__()
        self.up = nn.ModuleList(nn.Linear(width, 2 * inner_width, bias=False) for _ in range(experts))
        self.down = nn.ModuleList(nn.Linear(inner_width, width, bias=False) for _ in range(experts))

    def forward(self, tokens: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        result = torch.zeros_like(tokens)
        for expert, (up, down) in enumerate(zip(self.up, self.down, strict=True)):
            rows, ranks = torch.where(chosen == expert)
            gate, value = up(tokens[rows]).chunk(2, dim=-1)
            update = down(functional.silu(gate) * value) * weights[rows, ranks, None]
            result = result.index_put((rows,), result[rows] + update)
        return result


class DenseExperts(nn.Module):
    """All experts run on all tokens in one batched matmul, so that no shape depends on the routing."""

    def __init__(self, experts: int, width: int, inner_width: int) -> None:
        super().__init__()
        self.up = nn.Parameter(torch.empty(experts, width, 2 * inner_width))
        self.down = nn.Parameter(torch.empty(experts, inner_width, width))

    def forward(self, tokens: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        shares = tokens.new_zeros(tokens.shape[0], len(self.up)).scatter(1, chosen, weights)
        gate, value = (tokens @ self.up).chunk(2, dim=-1)
        return (((functional.silu(gate) * value) @ self.down) * shares.T[:, :, None]).sum(0)


def _widths(width: int, inner_width: int, heads: int) -> dict[str, int]:
    return {"hidden_size": width, "intermediate_size": inner_width, "num_attention_heads": heads}


def _encoder(class_name: str, output: str = "last_hidden_state", **settings: Any) -> Model:
    module = stock(class_name, **{**_IDS, "num_hidden_layers": 2, **settings})
    return network(module, output, **text(VOCABULARY, batch=2))


def _decoder(class_name: str, **settings: Any) -> nn.Module:
    return stock(class_name, **{**_IDS, "num_hidden_layers": 2, "use_cache": False, **settings})


def _prefill(module: nn.Module, batch: int = 1) -> Model:
    return network(module, "logits", **text(VOCABULARY, batch))


def _scan(module: nn.Module, tokens: int) -> Model:
    return network(module, "logits", input_ids=torch.randint(VOCABULARY, (1, tokens)))


deberta = partial(
    _encoder,
    "DebertaV2ForTokenClassification",
    "logits",
    **_widths(384, 1536, 6),
    relative_attention=True,
    position_buckets=256,
    pos_att_type=["p2c", "c2p"],
    norm_rel_ebd="layer_norm",
    share_att_key=True,
    position_biased_input=False,
    num_labels=9,
)
modernbert = partial(_encoder, "ModernBertModel", cls_token_id=1, sep_token_id=2)
mobilebert = partial(_encoder, "MobileBertForSequenceClassification", "logits")
mpnet = partial(_encoder, "MPNetModel", num_hidden_layers=1)
nomic_bert = partial(_encoder, "NomicBertModel", num_hidden_layers=1)
convbert = partial(_encoder, "ConvBertModel", **_widths(256, 1024, 4), embedding_size=128)


def clip() -> Model:
    module = stock(
        "CLIPModel", text_config={**_IDS, "num_hidden_layers": 1}, vision_config={"num_hidden_layers": 1}
    )
    return network(module, "logits_per_image", input_ids=torch.randint(VOCABULARY, (4, 77)), **image())


def gemma3() -> Model:
    layers = ["sliding_attention", "full_attention"]
    settings = {"num_key_value_heads": 1, "sliding_window": 512, "layer_types": layers}
    return _prefill(_decoder("Gemma3ForCausalLM", **_widths(640, 2048, 4), **settings), batch=2)


def gpt_neox() -> Model:
    return _prefill(_decoder("GPTNeoXForCausalLM", **_widths(512, 2048, 8)))


def bloom() -> Model:
    return _prefill(_decoder("BloomForCausalLM", hidden_size=1024, n_head=16, num_hidden_layers=1))


def lfm2() -> Model:
    settings = {"num_key_value_heads": 8, "layer_types": ["conv", "full_attention"]}
    return _prefill(_decoder("Lfm2ForCausalLM", **_widths(1024, 3072, 16), **settings))


def _qwen3() -> nn.Module:
    settings = {"num_key_value_heads": 8, "head_dim": 128, "num_hidden_layers": 1}
    return _decoder("Qwen3ForCausalLM", **_widths(1024, 3072, 16), **settings)


def qwen3_prefill() -> Model:
    return _prefill(_qwen3())


def qwen3_decode() -> Model:
    inputs = {
        "input_ids": torch.randint(VOCABULARY, (1, 1)),
        "attention_mask": torch.ones(1, TOKENS + 1, dtype=torch.int64),
        "position_ids": torch.tensor([[TOKENS]]),
        "past_key_0": torch.randn(1, 8, TOKENS, 128),
        "past_value_0": torch.randn(1, 8, TOKENS, 128),
    }
    past = ("batch", "", "past")
    axes = {"attention_mask": ("batch", "past + 1"), "past_key_0": past, "past_value_0": past}
    return Model(CachedDecoder(_qwen3(), layers=1), inputs, axes)


def mixtral() -> Model:
    settings = {"num_key_value_heads": 8, "num_local_experts": 4, "num_hidden_layers": 1}
    module = _decoder("MixtralForCausalLM", **_widths(1024, 512, 16), **settings)
    module.set_submodule("model.layers.0.mlp.experts", RoutedExperts(4, 1024, 512))
    return _prefill(module)


def deepseek() -> Model:
    experts = {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "num_experts_per_tok": 2}
    module = _decoder(
        "DeepseekV3ForCausalLM",
        **_widths(1024, 512, 8),
        **experts,
        num_key_value_heads=8,
        q_lora_rank=384,
        moe_intermediate_size=256,
        first_k_dense_replace=0,
        num_hidden_layers=1,
    )
    module.set_submodule("model.layers.0.mlp.experts", DenseExperts(8, 1024, 256))
    return _prefill(module)


def mamba() -> Model:
    return _scan(_decoder("MambaForCausalLM", num_hidden_layers=1, use_associative_scan=False), tokens=8)


def mamba2() -> Model:
    settings = {"hidden_size": 768, "num_heads": 24, "n_groups": 1, "chunk_size": 32}
    return _scan(_decoder("Mamba2ForCausalLM", num_hidden_layers=1, **settings), tokens=64)


def rwkv() -> Model:
    return _scan(_decoder("RwkvForCausalLM", hidden_size=768, rescale_every=0), tokens=2)
