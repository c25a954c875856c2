"""Write SmolVLM-500M with a 4-bit decoder, packed by `compressed-tensors`.

python -m reference.quantized.smolvlm FOLDER
"""

import argparse
import shutil
from pathlib import Path

from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

from reference.quantized.compressed import Compressed
from reference.quantized.scheme import DECODER_LAYERS, linear_layers, matching, take_linear, within

MODEL = "HuggingFaceTB/SmolVLM-500M-Instruct"
# The usual group of 128 does not divide the decoder's width of 960.
SCHEME = Compressed("pack-quantized", {"num_bits": 4, "type": "int", "symmetric": False, "group_size": 64})


def quantize(source: Path, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for file in source.glob("*.json"):
        shutil.copyfile(file, folder / file.name)
    weights = load_file(source / "model.safetensors")
    layers = matching(linear_layers(weights), DECODER_LAYERS)
    left_alone = set(linear_layers(weights)) - set(layers)
    SCHEME.write_settings(folder, sorted(left_alone))
    for layer in layers:
        packed = SCHEME.pack(layer, take_linear(weights, layer))
        weights |= within(layer, packed)
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    print(f"{folder}: {len(layers)} layers in 4 bits")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to write the checkpoint: a new or empty folder")
    folder = parser.parse_args().folder
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        parser.error(f"{folder} is not an empty folder")
    quantize(Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"])), folder)


if __name__ == "__main__":
    main()
