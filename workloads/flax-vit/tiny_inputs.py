"""Writes a one-layer ViT config and plain images to a folder, so that a rehearsal downloads no model or data."""

import sys
from pathlib import Path

from PIL import Image
from transformers import ViTConfig

if __name__ == "__main__":
    root = Path(sys.argv[1])
    ViTConfig(hidden_size=32, intermediate_size=64, num_attention_heads=2, num_hidden_layers=1).save_pretrained(root)
    for color in ("red", "blue"):
        folder = root / "images" / color
        folder.mkdir(parents=True)
        for number in range(128):
            Image.new("RGB", (32, 32), color).save(folder / f"{number}.png")
