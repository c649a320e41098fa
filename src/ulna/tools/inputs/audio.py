"""From a recording, as people save them, to the input of a model that takes a waveform."""

import re

import numpy as np

from ulna.errors import InputError
from ulna.files import PathLike
from ulna.ir import Array, TensorSpec, is_float, shape_text
from ulna.records import record
from ulna.runtime import Model

SUFFIXES = (".wav", ".flac", ".ogg", ".mp3")
MAGIC = re.compile(rb"(RIFF|RIFX|RF64)....WAVE|fLaC|OggS", re.DOTALL)

_USUAL_RATE = 16_000
_FEWEST_SAMPLES = 8_000
"""A shorter input may be a keyword spotter's flattened features. This is half a second of sound."""
_SAMPLES_IN_10_MS = 160
_RATE_INPUTS = ("sr", "sample_rate", "sampling_rate")
_NAME_OF_SOUND = re.compile("audio|wav|pcm|sample", re.IGNORECASE)
_NAME_OF_FEATURES = re.compile("feat|mel|mfcc|spec|fbank|stft", re.IGNORECASE)


@record
class Recording:
    """A sound as one model's input. A model with a fixed length takes it a window at a time."""

    windows: Array
    """Along its first axis, the input for each run."""
    window_seconds: float
    rate: int
    note: str


def _stated_rate(model: Model) -> int | None:
    stated = str(model.metadata.get("sample_rate", model.metadata.get("sampling_rate")))
    return int(stated) if stated.isdecimal() else None


def _time_axis(spec: TensorSpec) -> int | None:
    """The axis of samples, if the others are only a batch and one or two channels."""
    axes = [axis for axis, extent in enumerate(spec.shape) if extent not in (1, 2)]
    if len(axes) > 1 and axes[0] == 0 and spec.shape[0] is None:
        del axes[0]  # a free batch
    return axes[0] if len(axes) == 1 and spec.shape.count(2) <= 1 else None


def _looks_like_samples(name: str, length: int | None) -> bool:
    """A short waveform has the same shape as a row of features, so only its name can tell them apart."""
    if _NAME_OF_FEATURES.search(name):
        return False
    if length is None or length >= _FEWEST_SAMPLES:
        return True
    return bool(_NAME_OF_SOUND.search(name)) and length >= _SAMPLES_IN_10_MS and length % 16 == 0


def _decode(path: PathLike) -> tuple[Array, int]:
    """`[samples, channels]` from -1 to 1, and the sample rate."""
    try:
        import soundfile
    except OSError as error:  # where there is no wheel that includes the C library
        raise InputError(f"{path} can't be read until libsndfile is installed: {error}") from None
    try:
        with open(path, "rb") as file:
            samples, rate = soundfile.read(file, dtype="float32", always_2d=True)
    except soundfile.LibsndfileError as error:
        raise InputError(f"{path} can't be read as sound: {error.error_string}") from None
    if not samples.size:
        raise InputError(f"{path} holds no samples")
    return samples, rate


def _check_rate(path: PathLike, rate: int, known: int | None) -> None:
    wanted = known or _USUAL_RATE
    if rate == wanted:
        return
    resample = f"resample the file, as with `ffmpeg -i IN.wav -ar {wanted} OUT.wav`"
    if known:
        raise InputError(f"{path} has a sample rate of {rate} Hz, but the model takes {wanted} Hz; {resample}")
    raise InputError(
        f"{path} has a sample rate of {rate} Hz. The model doesn't state its own, and most take {wanted} Hz: "
        f"{resample}, or give the model's rate with --sample-rate"
    )


def check_rate_input(recording: Recording, spec: TensorSpec, array: Array) -> None:
    """Some models, such as Silero's, are told the sample rate by another input."""
    if spec.name in _RATE_INPUTS and array.size == 1 and array.item() != recording.rate:
        raise InputError(
            f"the sound has a sample rate of {recording.rate} Hz, but input {spec.name!r} is {array.item()}"
        )


def read_recording(model: Model, spec: TensorSpec, path: PathLike, sample_rate: int | None) -> Recording:
    """`sample_rate` is the model's, if the caller knows it."""
    described = f"{path} is sound, but input {spec.name!r} of {shape_text(spec.shape)} {spec.dtype}"
    features = "features, such as a spectrogram or MFCCs: compute them as in training, and give an .npy file"
    takes_pcm = spec.dtype == np.int16 and not spec.quantization
    if not (takes_pcm or spec.quantization or is_float(spec.dtype)):
        raise InputError(f"{described} takes no waveform, whose samples would be floats, quantized or int16")
    if (axis := _time_axis(spec)) is None:
        raise InputError(f"{described} takes no waveform. If the model is for sound, it wants {features}")
    known_rate = sample_rate or _stated_rate(model)
    if not known_rate and not _looks_like_samples(spec.name, spec.shape[axis]):
        raise InputError(f"{described} seems to want {features}. If it does take a waveform, give its --sample-rate")

    samples, rate = _decode(path)
    _check_rate(path, rate, known_rate)
    count, found = samples.shape
    notes = [f"{count / rate:.2f} s at {rate} Hz" + ("" if known_rate else " (the model states no rate)")]
    channels = 2 if 2 in spec.shape else 1
    if found != channels:
        samples = samples.mean(1, keepdims=True).repeat(channels, 1)
        notes.append(f"{found} channels mixed to one" if found > 1 else "the same on both channels")
    length = spec.shape[axis] or count
    windows = np.pad(samples, [(0, -count % length), (0, 0)]).reshape(-1, length, channels)
    if len(windows) > 1:
        notes.append(f"{len(windows):,} windows of {length:,} samples")
    if count % length:
        notes.append(f"{-count % length:,} samples of silence added")

    if 2 in spec.shape[:axis]:
        windows = windows.swapaxes(1, 2)
    shape = [length if place == axis else extent or 1 for place, extent in enumerate(spec.shape)]
    if takes_pcm:
        windows = np.clip(np.rint(windows * 2**15), *spec.storage.bounds)
    stored = spec.quantize(np.ascontiguousarray(windows).reshape(-1, *shape))
    return Recording(stored, length / rate, rate, ", ".join(notes))
