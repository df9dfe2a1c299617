"""Writes plain images to a folder, so that a rehearsal downloads no data."""

import sys
from pathlib import Path

from PIL import Image

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(exist_ok=True)
    for shade in range(0, 256, 8):
        Image.new("RGB", (32, 32), (shade, 0, 255 - shade)).save(folder / f"{shade}.png")
