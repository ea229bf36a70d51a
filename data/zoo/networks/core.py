"""The core of the zoo, on which the headline figures are measured."""

import torch
import transformers
from torch import nn

from networks import core_modules as modules
from networks.common import CLASSES, TOKENS, Model, image, text
from networks.language import CachedDecoder


def bert(batch: int = 1) -> Model:
    config = transformers.BertConfig(num_hidden_layers=2, use_cache=False)
    segments = {"token_type_ids": torch.randint(2, (batch, TOKENS))}
    return Model(transformers.BertModel(config), text(config.vocab_size, batch) | segments)


def bert_batched() -> Model:
    """The dynamo exporter takes an example extent of 1 for a constant, so this has two sequences."""
    return bert(batch=2)


def gpt2() -> Model:
    config = transformers.GPT2Config(n_layer=2, use_cache=False)
    return Model(transformers.GPT2Model(config), text(config.vocab_size))


def tiny_llama() -> transformers.LlamaConfig:
    """TinyLlama's widths. Its 32,000-word embedding and head alone would weigh over 500 MB."""
    return transformers.LlamaConfig(
        vocab_size=2048,
        hidden_size=2048,
        intermediate_size=5632,
        num_hidden_layers=2,
        num_attention_heads=32,
        num_key_value_heads=4,
        rms_norm_eps=1e-5,
        use_cache=False,
    )


def llama_prefill() -> Model:
    config = tiny_llama()
    positions = {"position_ids": torch.arange(TOKENS)[None]}
    return Model(transformers.LlamaForCausalLM(config), text(config.vocab_size) | positions)


def llama_prefill_float16() -> Model:
    model = llama_prefill()
    # Not Module.half(): the rotary frequencies stay float32, as they do in a loaded checkpoint.
    for parameter in model.module.parameters():
        parameter.data = parameter.data.half()
    return model


def llama_decode() -> Model:
    config = tiny_llama()
    past_tokens = 4 * TOKENS - 1
    inputs = {
        "input_ids": torch.randint(config.vocab_size, (1, 1)),
        "attention_mask": torch.ones(1, past_tokens + 1, dtype=torch.int64),
        "position_ids": torch.tensor([[past_tokens]]),
    }
    for index in range(config.num_hidden_layers):
        for part in ("key", "value"):
            inputs[f"past_{part}_{index}"] = torch.randn(1, 4, past_tokens, 64)
    return Model(CachedDecoder(transformers.LlamaForCausalLM(config), config.num_hidden_layers), inputs)


def t5() -> Model:
    config = transformers.T5Config(num_layers=2, num_decoder_layers=2, use_cache=False)
    targets = {"decoder_input_ids": torch.randint(config.vocab_size, (1, 32))}
    return Model(transformers.T5Model(config), text(config.vocab_size) | targets)


def whisper_encoder() -> Model:
    config = transformers.WhisperConfig(encoder_layers=2, decoder_layers=1)
    encoder = transformers.WhisperModel(config).encoder
    return Model(encoder, {"input_features": torch.randn(1, config.num_mel_bins, 3000)})


def vit() -> Model:
    config = transformers.ViTConfig(num_hidden_layers=2)
    config.num_labels = CLASSES
    return Model(transformers.ViTForImageClassification(config), image())


def swin() -> Model:
    config = transformers.SwinConfig(depths=[2, 2, 2, 2])
    config.num_labels = CLASSES
    return Model(transformers.SwinForImageClassification(config), image())


def convnext() -> Model:
    config = transformers.ConvNextConfig(depths=[2, 2, 2, 2])
    config.num_labels = CLASSES
    return Model(transformers.ConvNextForImageClassification(config), image())


def resnet50() -> Model:
    config = transformers.ResNetConfig()
    config.num_labels = CLASSES
    return Model(transformers.ResNetForImageClassification(config), image())


def mobilenet_v2() -> Model:
    config = transformers.MobileNetV2Config(tf_padding=False)
    config.num_labels = CLASSES
    return Model(transformers.MobileNetV2ForImageClassification(config), image())


def efficientnet() -> Model:
    config = transformers.EfficientNetConfig(
        image_size=224, width_coefficient=1.0, depth_coefficient=1.0, hidden_dim=1280
    )
    config.num_labels = CLASSES
    network = transformers.EfficientNetForImageClassification(config)
    # The stock pooler spells a global average as a 1280 x 1280 window over a 7 x 7 map.
    network.efficientnet.set_submodule("pooler", nn.AdaptiveAvgPool2d(1))
    return Model(network, image())


def unet_block() -> Model:
    inputs = {"latent": torch.randn(1, 4, 32, 32), "timestep": torch.tensor([500])}
    return Model(modules.UNetBlock(latent_channels=4, width=320), inputs)


def lstm() -> Model:
    steps, batch, width = 4, 64, 512
    inputs = {
        "steps": torch.randn(steps, batch, width),
        "hidden": torch.randn(batch, width),
        "cell": torch.randn(batch, width),
    }
    return Model(modules.UnrolledLstm(width), inputs)


def dlrm() -> Model:
    table_rows = [100_000, 50_000, 20_000, 10_000, 5_000, 2_000, 1_000, 1_000]
    batch, dense_features, bag = 256, 13, 20
    inputs = {
        "dense": torch.randn(batch, dense_features),
        "sparse": torch.randint(min(table_rows), (len(table_rows), batch, bag)),
    }
    return Model(modules.Recommender(dense_features, table_rows, width=64), inputs)


def preprocessing() -> Model:
    frame = torch.randint(256, (1, 480, 640, 3), dtype=torch.uint8)
    return Model(modules.Preprocessing(crop=448, border=32), {"frame": frame})


def adamw() -> Model:
    shapes = {"expansion": (3072, 768), "projection": (768, 768), "filter": (128, 64, 3, 3), "bias": (768,)}
    inputs = {"step": torch.tensor([100]), "rate": torch.tensor([1e-3])}
    for name, shape in shapes.items():
        for suffix in ("", "_gradient", "_mean", "_variance"):
            inputs[name + suffix] = torch.randn(shape)
    return Model(modules.AdamWStep(list(shapes)), inputs)
