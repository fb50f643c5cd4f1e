"""Loading a COCO annotation file of 500 MB, against `json.load`: peak memory and CPU time."""

import json
import sys
from functools import partial
from pathlib import Path

import harness
import numpy as np

FILE_BYTES = 500_000_000
OBJECTS_PER_IMAGE = 7  # as in COCO's training set
REPORT = "; import resource as r; u = r.getrusage(r.RUSAGE_SELF); print(u.ru_maxrss * 1024, u.ru_utime + u.ru_stime)"
# `to_bag` reads the file, finds its images, and holds every task's input at once, which a build does not.
LOAD = "import imgparquet as ip; ip.from_coco('annotations.json', 'images', masks={}).to_bag()"
PROGRAMS = {
    "`json.load`": "import json; json.load(open('annotations.json'))",
    "`from_coco`": LOAD.format(False),
    "`from_coco(masks=True)`": LOAD.format(True),
}


def fill(size: int, folder: Path) -> None:
    """Write polygons of 8 to 50 points with two decimals, like COCO's, and an empty file for each image."""
    rng = np.random.default_rng(0)
    polygons = [json.dumps((rng.random(2 * n) * 480).round(2).tolist()) for n in rng.integers(8, 51, 1000)]
    count = 0
    with (folder / "annotations.json").open("w") as file:
        written = file.write('{"annotations": [')
        while written < size:
            written += file.write(
                f'{", " * bool(count)}{{"segmentation": [{polygons[count % 1000]}], "area": 2765.14865, '
                f'"iscrowd": 0, "image_id": {count // OBJECTS_PER_IMAGE}, "bbox": [199.84, 200.46, 77.71, 70.88], '
                f'"category_id": {count % 80}, "id": {count}}}'
            )
            count += 1
        numbers = range(count // OBJECTS_PER_IMAGE + 1)
        images = [{"file_name": f"{n:012}.jpg", "height": 480, "width": 640, "id": n} for n in numbers]
        categories = [{"id": n, "name": f"class {n}"} for n in range(80)]
        file.write(f'], "images": {json.dumps(images)}, "categories": {json.dumps(categories)}}}')
    (folder / "images").mkdir()
    for image in images:
        (folder / "images" / image["file_name"]).touch()


def main() -> None:
    args = harness.argument_parser(__doc__).parse_args()
    size = round(FILE_BYTES * args.scale)
    folder = harness.prepare(args.work / f"coco-{size}", partial(fill, size))
    rows = []
    for name, program in PROGRAMS.items():
        run = harness.run([sys.executable, "-c", program + REPORT], cwd=folder, sample_every=60)
        peak, seconds = map(float, run.stdout.split())
        rows.append([name, f"{peak / 1e6:,.0f}", f"{seconds:.1f}"])
    megabytes = (folder / "annotations.json").stat().st_size / 1e6
    harness.print_table([f"A file of {megabytes:,.0f} MB", "Peak memory, MB", "CPU seconds"], rows)


if __name__ == "__main__":
    main()
