"""Speech in: recognisers, a speaker embedding and enhancers. Speech out: a synthesiser and vocoders."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from networks.common import Attention, Gate, Model, Residual, network, stock

_MELS = 80


def conformer() -> Model:
    module = stock("ParakeetEncoder", hidden_size=512, intermediate_size=2048, num_hidden_layers=1)
    return network(module, "last_hidden_state", input_features=torch.randn(1, 800, _MELS))


def moonshine() -> Model:
    module = stock("MoonshineModel", encoder_num_hidden_layers=2, decoder_num_hidden_layers=1, vocab_size=64)
    return network(module.encoder, "last_hidden_state", input_values=torch.randn(2, 16000))


def _conv_norm(a: int, b: int, kernel: int = 1, dilation: int = 1) -> nn.Module:
    conv = nn.Conv1d(a, b, kernel, padding=dilation * (kernel // 2), dilation=dilation)
    return nn.Sequential(conv, nn.ReLU(), nn.BatchNorm1d(b))


class QuartzNet(nn.Module):
    """Long depthwise convolutions over log-mel features, which it normalises itself."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(self._separable(64, 256, 33), nn.ReLU())
        self.block = nn.Sequential(self._separable(256, 512, 51), nn.ReLU(), self._separable(512, 512, 51))
        self.shortcut = nn.Sequential(nn.Conv1d(256, 512, 1), nn.BatchNorm1d(512))
        self.head = nn.Sequential(nn.ReLU(), nn.Conv1d(512, 1024, 1), nn.ReLU(), nn.Conv1d(1024, 29, 1))

    @staticmethod
    def _separable(a: int, b: int, kernel: int) -> nn.Module:
        depthwise = nn.Conv1d(a, a, kernel, padding=kernel // 2, groups=a, bias=False)
        return nn.Sequential(depthwise, nn.Conv1d(a, b, 1, bias=False), nn.BatchNorm1d(b))

    def forward(self, mels: Tensor) -> Tensor:
        logs = (mels.abs() + 2**-24).log()
        features = self.stem((logs - logs.mean(2, keepdim=True)) / (logs.std(2, keepdim=True) + 1e-5))
        return self.head(self.block(features) + self.shortcut(features)).transpose(1, 2).log_softmax(2)


def quartznet() -> Model:
    return network(QuartzNet(), "characters", mels=torch.randn(1, 64, 200))


class SpeakerEmbedding(nn.Module):
    """An x-vector network with squeeze-and-excitation, and attentive pooling of statistics."""

    def __init__(self) -> None:
        super().__init__()
        squeeze = (nn.AdaptiveAvgPool1d(1), nn.Conv1d(512, 128, 1), nn.ReLU())
        excite = Gate(*squeeze, nn.Conv1d(128, 512, 1), nn.Sigmoid())
        block = Residual(_conv_norm(512, 512, 3, dilation=2), excite)
        self.frames = nn.Sequential(_conv_norm(_MELS, 512, 5), block, _conv_norm(512, 1536))
        self.attention = nn.Sequential(
            _conv_norm(1536, 128), nn.Tanh(), nn.Conv1d(128, 1536, 1), nn.Softmax(2)
        )
        self.head = nn.Sequential(nn.BatchNorm1d(3072), nn.Linear(3072, 192))

    def forward(self, mels: Tensor) -> Tensor:
        frames = self.frames((mels - mels.mean(1, keepdim=True)).transpose(1, 2))
        weights = self.attention(frames)
        mean = (weights * frames).sum(2)
        deviation = (weights * (frames - mean[:, :, None]) ** 2).sum(2).clamp(min=1e-12).sqrt()
        return self.head(torch.cat([mean, deviation], 1))


def xvector() -> Model:
    return network(SpeakerEmbedding(), "embedding", mels=torch.randn(2, 200, _MELS))


class NoiseSuppressor(nn.Module):
    """NSNet2: two GRUs predict a gain for each bin of a complex spectrum."""

    def __init__(self) -> None:
        super().__init__()
        self.enter, self.gru = nn.Linear(257, 400), nn.GRU(400, 400, 2, batch_first=True)
        self.gain = nn.Sequential(nn.Linear(400, 600), nn.ReLU(), nn.Linear(600, 257), nn.Sigmoid())

    def forward(self, spectrum: Tensor) -> Tensor:
        power = (spectrum[..., 0] ** 2 + spectrum[..., 1] ** 2).clamp(min=1e-12).log10()
        return spectrum * self.gain(self.gru(self.enter(power).relu())[0]).clamp(min=1e-4)[..., None]


def nsnet() -> Model:
    return network(NoiseSuppressor(), "enhanced", spectrum=torch.randn(1, 100, 257, 2))


class Synthesiser(nn.Module):
    """FastSpeech 2, given the phoneme that each frame belongs to."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.attention = nn.Embedding(80, 256), Attention(256, 2)
        self.convs = nn.Sequential(nn.Conv1d(256, 1024, 9, padding=4), nn.ReLU(), nn.Conv1d(1024, 256, 1))
        self.norms = nn.ModuleList(nn.LayerNorm(256) for _ in range(3))
        self.variance, self.duration = nn.Conv1d(256, 256, 3, padding=1), nn.Linear(256, 1)
        self.mel = nn.Linear(256, _MELS)
        first = (nn.Conv1d(_MELS, 512, 5, padding=2), nn.BatchNorm1d(512), nn.Tanh())
        self.postnet = Residual(*first, nn.Conv1d(512, _MELS, 5, padding=2))

    def forward(self, phonemes: Tensor, alignment: Tensor) -> tuple[Tensor, Tensor]:
        padding, tokens = (phonemes == 0)[:, :, None], self.embedding(phonemes)
        tokens = self.norms[0](tokens + self.attention(tokens)).masked_fill(padding, 0)
        tokens = self.norms[1](tokens + self.convs(tokens.transpose(1, 2)).transpose(1, 2)).masked_fill(
            padding, 0
        )
        log_frames = self.duration(
            self.norms[2](self.variance(tokens.transpose(1, 2)).transpose(1, 2).relu())
        )
        return self.postnet(self.mel(tokens[:, alignment]).transpose(1, 2)), (log_frames.exp() - 1).clamp(
            min=0
        )


def fastspeech2() -> Model:
    inputs = {"phonemes": torch.randint(80, (1, 64)), "alignment": torch.arange(400) * 64 // 400}
    return network(Synthesiser(), "mels", "durations", **inputs)


class Vocos(nn.Module):
    """ConvNeXt blocks over frames, and a head that gives a complex spectrum."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Conv1d(100, 512, 7, padding=3)
        self.depthwise = nn.ModuleList(nn.Conv1d(512, 512, 7, padding=3, groups=512) for _ in range(2))
        self.mixers = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(512), nn.Linear(512, 1536), nn.GELU(), nn.Linear(1536, 512))
            for _ in range(2)
        )
        self.gains = nn.ParameterList(torch.empty(512) for _ in range(2))
        self.head = nn.Sequential(nn.LayerNorm(512), nn.Linear(512, 1026))

    def forward(self, mels: Tensor) -> tuple[Tensor, Tensor]:
        frames = self.stem(mels)
        for depthwise, mixer, gain in zip(self.depthwise, self.mixers, self.gains, strict=True):
            frames = frames + (gain * mixer(depthwise(frames).transpose(1, 2))).transpose(1, 2)
        magnitude, phase = self.head(frames.transpose(1, 2)).transpose(1, 2).split(513, 1)
        magnitude = magnitude.exp().clamp(max=100)
        return magnitude * phase.cos(), magnitude * phase.sin()


def vocos() -> Model:
    return network(Vocos(), "real", "imaginary", mels=torch.randn(2, 100, 128))


class WaveNet(nn.Module):
    """The gated, dilated layers of Parallel WaveGAN, with the mels already at the rate of the samples."""

    def __init__(self) -> None:
        super().__init__()
        pointwise = partial(nn.Conv1d, kernel_size=1)
        self.stem = pointwise(1, 64)
        self.dilated = nn.ModuleList(nn.Conv1d(64, 128, 3, padding=d, dilation=d) for d in (1, 2, 4))
        self.conditions = nn.ModuleList(pointwise(_MELS, 128) for _ in range(3))
        self.outputs = nn.ModuleList(pointwise(64, 128) for _ in range(3))
        self.head = nn.Sequential(nn.ReLU(), pointwise(64, 64), nn.ReLU(), pointwise(64, 1))

    def forward(self, noise: Tensor, mels: Tensor) -> Tensor:
        samples, skips = self.stem(noise), []
        mels = functional.interpolate(mels, scale_factor=256)
        for dilated, condition, output in zip(self.dilated, self.conditions, self.outputs, strict=True):
            value, gate = (dilated(samples) + condition(mels)).split(64, 1)
            update, skip = output(value.tanh() * gate.sigmoid()).split(64, 1)
            samples = (samples + update) * 0.5**0.5
            skips.append(skip)
        return self.head(sum(skips[1:], skips[0]) * 3**-0.5)


def wavenet() -> Model:
    return network(WaveNet(), "waveform", noise=torch.randn(1, 1, 8192), mels=torch.randn(1, _MELS, 32))


def encodec() -> Model:
    return network(stock("EncodecModel").decoder, "waveform", latents=torch.randn(1, 128, 75))


def dac() -> Model:
    module = stock("DacModel", encoder_hidden_size=32, decoder_hidden_size=384, downsampling_ratios=[4, 8])
    return network(module.decoder, "waveform", latents=0.1 * torch.randn(1, module.config.hidden_size, 64))
