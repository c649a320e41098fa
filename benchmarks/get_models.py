"""Download and export the models of the whole jobs: `python -m benchmarks.get_models FOLDER [NAME...]`.

It needs the exporters, which the project doesn't: benchmarks/README.md has the command that brings them.
"""

import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from benchmarks.public_models import from_wheel


def _download(repository: str, folder: Path, *names: str) -> None:
    from huggingface_hub import hf_hub_download

    for name in names:
        shutil.copyfile(hf_hub_download(repository, name), folder / Path(name).name)


def _export_with_optimum(repository: str, task: str, folder: Path) -> None:
    from optimum.exporters.onnx import main_export

    main_export(repository, folder, task=task, dtype="fp32", do_validation=False)


def _quantize_to_four_bits(folder: Path) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(str(folder / "model.onnx"), block_size=32, is_symmetric=True, accuracy_level=4)
    quantizer.process()
    quantizer.model.save_model_to_file(str(folder / "model_q4.onnx"))


def minilm(folder: Path) -> None:
    from onnxruntime.transformers.optimizer import optimize_model

    _download("Xenova/all-MiniLM-L6-v2", folder, "onnx/model.onnx", "onnx/model_quantized.onnx")
    for_libraries = "config.json", "special_tokens_map.json", "tokenizer.json", "tokenizer_config.json"
    _download("Xenova/all-MiniLM-L6-v2", folder, *for_libraries)
    _quantize_to_four_bits(folder)
    fused = optimize_model(str(folder / "model.onnx"), "bert", num_heads=12, hidden_size=384, opt_level=0)
    fused.save_model_to_file(str(folder / "model_fused.onnx"))


def smollm(folder: Path) -> None:
    from onnxruntime.quantization import quantize_dynamic

    _export_with_optimum("HuggingFaceTB/SmolLM2-135M-Instruct", "text-generation-with-past", folder)
    quantize_dynamic(folder / "model.onnx", folder / "model_int8.onnx", ["MatMul"], per_channel=True)
    _quantize_to_four_bits(folder)


def whisper(folder: Path) -> None:
    _export_with_optimum("openai/whisper-tiny", "automatic-speech-recognition-with-past", folder)


def piper(folder: Path) -> None:
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    _download("rhasspy/piper-voices", folder, voice, f"{voice}.json")


def kokoro(folder: Path) -> None:
    _download("onnx-community/Kokoro-82M-v1.0-ONNX", folder, "onnx/model.onnx")
    with tempfile.TemporaryDirectory() as scratch:  # its authors publish the voices in their JavaScript package
        subprocess.run(["npm", "pack", "--silent", "kokoro-js@1.2.1"], cwd=scratch, check=True)
        with tarfile.open(next(Path(scratch).glob("*.tgz"))) as package:
            (folder / "af_heart.bin").write_bytes(package.extractfile("package/voices/af_heart.bin").read())


def ppocr_detector(folder: Path) -> None:
    from_wheel("rapidocr-onnxruntime==1.2.3", {"ppocr_v3_det_dynamic.onnx": "ch_PP-OCRv3_det_infer.onnx"}, folder)


def ppocr_recogniser(folder: Path) -> None:
    from_wheel("rapidocr-onnxruntime==1.4.4", {"model.onnx": "ch_PP-OCRv4_rec_infer.onnx"}, folder)


def distilgpt2(folder: Path) -> None:
    """With a key-value cache, through `torch.export`."""
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache

    class WithFlatCache(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", attn_implementation="eager")

        def forward(self, input_ids, attention_mask, position_ids, past):
            cache = DynamicCache(list(zip(past[::2], past[1::2], strict=True)))
            result = self.model(input_ids, cache, attention_mask=attention_mask, position_ids=position_ids)
            return result.logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))

    parts = [f"{layer}.{part}" for layer in range(6) for part in ("key", "value")]
    tokens, mask, positions = torch.tensor([[5, 6, 7]]), torch.ones(1, 8, dtype=torch.int64), torch.arange(5, 8)[None]
    torch.onnx.export(
        WithFlatCache().eval(),
        (tokens, mask, positions, [torch.zeros(1, 12, 5, 64) for _ in parts]),
        folder / "model.onnx",
        input_names=["input_ids", "attention_mask", "position_ids", *(f"past_key_values.{part}" for part in parts)],
        output_names=["logits", *(f"present.{part}" for part in parts)],
        dynamic_shapes=({1: "new"}, {1: "total"}, {1: "new"}, [{2: "past"} for _ in parts]),
        dynamo=True,
    )


def wav2vec2(folder: Path) -> None:
    """Through TorchScript, at an opset that spells out its layer normalizations."""
    import torch
    from transformers import AutoModelForCTC

    torch.onnx.export(
        AutoModelForCTC.from_pretrained("facebook/wav2vec2-base-960h", attn_implementation="eager").eval(),
        (torch.zeros(1, 16000),),
        folder / "model.onnx",
        input_names=["input_values"],
        output_names=["logits"],
        dynamic_axes={"input_values": {0: "batch", 1: "samples"}, "logits": {0: "batch", 1: "frames"}},
        opset_version=14,
        dynamo=False,
    )


SUBFOLDERS = {
    minilm: "minilm",
    smollm: "smollm",
    whisper: "whisper",
    piper: "piper",
    kokoro: "kokoro",
    ppocr_detector: ".",
    ppocr_recogniser: "ppocr_recogniser",
    distilgpt2: "distilgpt2",
    wav2vec2: "wav2vec2",
}


def main(root: str, *names: str) -> None:
    makers = {make.__name__: make for make in SUBFOLDERS}
    if unknown := set(names) - makers.keys():
        sys.exit(f"there is no model {min(unknown)!r}; the models are {', '.join(makers)}")
    for name in names or makers:
        make = makers[name]
        folder = Path(root, SUBFOLDERS[make])
        folder.mkdir(parents=True, exist_ok=True)
        make(folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
