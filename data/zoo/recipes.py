"""The table of the zoo: one recipe for each file."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from networks import core, detection, diffusion, language, segmentation, speech, tabular, vision
from networks.common import Model


@dataclass(frozen=True)
class Recipe:
    name: str
    architecture: str
    """Train and test splits are by architecture, so variants of one model share it."""
    kind: Literal["text", "vision", "audio", "tabular", "small"]
    exporter: Literal["dynamo", "torchscript"]
    opset: int
    model: Callable[[], Model]
    symbolic_axes: tuple[str, ...] = ()
    """Names for the leading axes of every input. An empty name leaves its axis fixed."""
    fold_constants: bool = True
    """Folding is also what merges BatchNorm into the convolution before it."""
    conversion: str = ""
    """A key of `converting.CONVERSIONS`, to apply after the export."""

    @property
    def tools(self) -> str:
        return "+".join(filter(None, (self.exporter, self.conversion)))


BATCH = ("batch",)
SEQUENCE = ("batch", "sequence")
IMAGE = ("batch", "", "height", "width")
FRAMES = ("batch", "", "frames")


RECIPES = (
    Recipe("bert", "bert", "text", "dynamo", 20, core.bert),
    Recipe("bert_torchscript", "bert", "text", "torchscript", 14, core.bert),
    Recipe("bert_dynamic", "bert", "text", "torchscript", 17, core.bert_batched, ("batch", "sequence")),
    Recipe("gpt2", "gpt2", "text", "dynamo", 18, core.gpt2),
    Recipe("gpt2_torchscript", "gpt2", "text", "torchscript", 17, core.gpt2),
    Recipe("llama_prefill", "llama", "text", "dynamo", 18, core.llama_prefill),
    Recipe("llama_prefill_float16", "llama", "text", "dynamo", 20, core.llama_prefill_float16),
    Recipe("llama_decode", "llama", "text", "torchscript", 17, core.llama_decode),
    Recipe("t5", "t5", "text", "torchscript", 15, core.t5),
    Recipe("whisper_encoder", "whisper", "audio", "dynamo", 18, core.whisper_encoder),
    Recipe("vit", "vit", "vision", "dynamo", 20, core.vit),
    Recipe("vit_torchscript", "vit", "vision", "torchscript", 16, core.vit),
    Recipe("swin", "swin", "vision", "dynamo", 18, core.swin),
    Recipe("convnext", "convnext", "vision", "torchscript", 17, core.convnext),
    Recipe("resnet50", "resnet", "vision", "torchscript", 15, core.resnet50, fold_constants=False),
    Recipe("mobilenet_v2", "mobilenet", "vision", "torchscript", 13, core.mobilenet_v2),
    Recipe("efficientnet", "efficientnet", "vision", "dynamo", 19, core.efficientnet),
    Recipe("unet_block", "unet", "vision", "dynamo", 18, core.unet_block),
    Recipe("lstm", "lstm", "small", "dynamo", 18, core.lstm),
    Recipe("dlrm", "dlrm", "small", "torchscript", 16, core.dlrm),
    Recipe("preprocessing", "preprocessing", "small", "dynamo", 19, core.preprocessing),
    # Not dynamo: its optimiser takes an epsilon of 1e-8 for zero, and drops the addition.
    Recipe("adamw", "adamw", "small", "torchscript", 13, core.adamw),
    Recipe("deberta", "deberta", "text", "torchscript", 17, language.deberta, SEQUENCE),
    Recipe("modernbert", "modernbert", "text", "dynamo", 18, language.modernbert, SEQUENCE),
    Recipe("mobilebert", "mobilebert", "text", "torchscript", 14, language.mobilebert, SEQUENCE),
    Recipe("mpnet", "mpnet", "text", "torchscript", 14, language.mpnet, SEQUENCE),
    Recipe(
        "mpnet_int8", "mpnet", "text", "torchscript", 14, language.mpnet, SEQUENCE, conversion="dynamic_int8"
    ),
    Recipe("nomic_bert", "nomic_bert", "text", "torchscript", 17, language.nomic_bert, SEQUENCE),
    Recipe("convbert", "convbert", "text", "torchscript", 17, language.convbert),
    Recipe("clip", "clip", "vision", "torchscript", 17, language.clip),
    Recipe("clip_float16", "clip", "vision", "torchscript", 17, language.clip, conversion="float16"),
    Recipe("gemma3", "gemma3", "text", "dynamo", 21, language.gemma3, SEQUENCE),
    Recipe("gpt_neox", "gpt_neox", "text", "torchscript", 17, language.gpt_neox, SEQUENCE),
    Recipe(
        "gpt_neox_int8",
        "gpt_neox",
        "text",
        "torchscript",
        17,
        language.gpt_neox,
        SEQUENCE,
        conversion="dynamic_int8",
    ),
    Recipe("bloom", "bloom", "text", "torchscript", 14, language.bloom, SEQUENCE),
    Recipe("lfm2", "lfm2", "text", "torchscript", 18, language.lfm2),
    Recipe("qwen3_decode", "qwen3", "text", "torchscript", 18, language.qwen3_decode, BATCH),
    Recipe(
        "qwen3_int4", "qwen3", "text", "torchscript", 18, language.qwen3_prefill, SEQUENCE, conversion="int4"
    ),
    Recipe("mixtral", "mixtral", "text", "torchscript", 18, language.mixtral, SEQUENCE),
    Recipe("deepseek", "deepseek", "text", "torchscript", 18, language.deepseek),
    Recipe("mamba", "mamba", "text", "dynamo", 18, language.mamba),
    Recipe("mamba2", "mamba2", "text", "dynamo", 18, language.mamba2),
    Recipe("rwkv", "rwkv", "text", "torchscript", 17, language.rwkv),
    Recipe("regnet", "regnet", "vision", "torchscript", 13, vision.regnet, IMAGE),
    Recipe("regnet_int8", "regnet", "vision", "torchscript", 13, vision.regnet, conversion="qlinear_int8"),
    Recipe("mobilevit", "mobilevit", "vision", "dynamo", 18, vision.mobilevit),
    Recipe("levit", "levit", "vision", "torchscript", 14, vision.levit),
    Recipe("swiftformer", "swiftformer", "vision", "torchscript", 17, vision.swiftformer, BATCH),
    Recipe("focalnet", "focalnet", "vision", "torchscript", 17, vision.focalnet),
    Recipe("cvt", "cvt", "vision", "torchscript", 15, vision.cvt, BATCH),
    Recipe("hiera", "hiera", "vision", "torchscript", 17, vision.hiera),
    Recipe("timesformer", "timesformer", "vision", "torchscript", 17, vision.timesformer),
    Recipe("swin2sr", "swin2sr", "vision", "torchscript", 17, vision.swin2sr),
    Recipe("densenet", "densenet", "vision", "torchscript", 12, vision.densenet, BATCH),
    Recipe("mobilenet_v3", "mobilenet", "vision", "torchscript", 14, vision.mobilenet_v3, IMAGE),
    Recipe(
        "mobilenet_v3_int8",
        "mobilenet",
        "vision",
        "torchscript",
        14,
        vision.mobilenet_v3,
        conversion="qdq_int8",
    ),
    Recipe("arcface", "arcface", "vision", "torchscript", 11, vision.arcface, BATCH),
    Recipe("esrgan", "esrgan", "vision", "torchscript", 17, vision.esrgan, IMAGE),
    Recipe("style_transfer", "style_transfer", "vision", "torchscript", 11, vision.style_transfer, IMAGE),
    Recipe("detr", "detr", "vision", "torchscript", 17, detection.detr),
    Recipe("rt_detr", "rt_detr", "vision", "torchscript", 17, detection.rt_detr),
    Recipe("yolov8", "yolov8", "vision", "torchscript", 17, detection.yolov8, BATCH),
    Recipe("yolov8_float16", "yolov8", "vision", "torchscript", 17, detection.yolov8, conversion="float16"),
    Recipe("ssdlite", "ssdlite", "vision", "torchscript", 12, detection.ssdlite),
    Recipe("superpoint", "superpoint", "vision", "dynamo", 18, detection.superpoint, IMAGE),
    Recipe("segformer", "segformer", "vision", "torchscript", 14, segmentation.segformer, IMAGE),
    Recipe("sam_decoder", "sam", "vision", "torchscript", 17, segmentation.sam_decoder),
    Recipe("deeplab", "deeplab", "vision", "torchscript", 13, segmentation.deeplab, IMAGE),
    Recipe("u2net", "u2net", "vision", "torchscript", 11, segmentation.u2net),
    Recipe("nnunet", "nnunet", "vision", "torchscript", 17, segmentation.nnunet, BATCH),
    Recipe("craft", "craft", "vision", "torchscript", 12, segmentation.craft, IMAGE),
    Recipe("crnn", "crnn", "vision", "torchscript", 14, segmentation.crnn, ("batch", "", "", "width")),
    Recipe("mgp_str", "mgp_str", "vision", "torchscript", 17, segmentation.mgp_str, BATCH),
    Recipe("conformer", "conformer", "audio", "torchscript", 17, speech.conformer),
    Recipe("moonshine", "moonshine", "audio", "dynamo", 18, speech.moonshine, BATCH),
    Recipe("quartznet", "quartznet", "audio", "torchscript", 13, speech.quartznet, FRAMES),
    Recipe("xvector", "xvector", "audio", "dynamo", 18, speech.xvector, ("batch", "frames")),
    Recipe("nsnet", "nsnet", "audio", "torchscript", 13, speech.nsnet, ("batch", "frames")),
    Recipe("fastspeech2", "fastspeech2", "audio", "torchscript", 15, speech.fastspeech2),
    Recipe("vocos", "vocos", "audio", "dynamo", 20, speech.vocos, FRAMES),
    Recipe("wavenet", "wavenet", "audio", "torchscript", 13, speech.wavenet),
    Recipe("encodec", "encodec", "audio", "torchscript", 17, speech.encodec),
    Recipe("dac", "dac", "audio", "torchscript", 17, speech.dac, FRAMES),
    Recipe("unet_attention", "unet", "vision", "torchscript", 14, diffusion.unet_attention, BATCH),
    Recipe("dit", "dit", "vision", "dynamo", 20, diffusion.dit, BATCH),
    Recipe("flux", "flux", "vision", "dynamo", 23, diffusion.flux),
    Recipe("vae_decoder", "vae", "vision", "torchscript", 17, diffusion.vae_decoder, BATCH),
    Recipe("deepfm", "deepfm", "tabular", "torchscript", 13, tabular.deepfm),
    Recipe("dcn", "dcn", "tabular", "dynamo", 18, tabular.dcn),
    Recipe("din", "din", "tabular", "torchscript", 15, tabular.din),
    Recipe("sasrec", "sasrec", "tabular", "torchscript", 17, tabular.sasrec, BATCH),
    Recipe("patchtst", "patchtst", "tabular", "dynamo", 18, tabular.patchtst),
    Recipe("gat", "gat", "tabular", "dynamo", 18, tabular.gat),
)
