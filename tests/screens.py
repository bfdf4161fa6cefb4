"""Screenshots with one white button on black, and a benchmark of them."""

import json
from pathlib import Path

from PIL import Image


def draw(path, size, box):
    image = Image.new("RGB", tuple(size))
    image.paste("white", tuple(box))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


def write_screenspot(folder, count, size=(400, 300)):
    """Button n is 20 pixels square, at (5 + 20n, 5)."""
    records = []
    for n in range(count):
        draw(folder / "images" / f"{n}.png", size, (5 + 20 * n, 5, 25 + 20 * n, 25))
        records.append({"instruction": f"button {n}", "img_filename": f"{n}.png", "bbox": [5 + 20 * n, 5, 20, 20]})
    (file := folder / "screenspot_web_v2.json").write_text(json.dumps(records))
    return file
