"""The contenders of `peers.py`, `cropping.py` and `sources.py`, and a virtual environment for each peer."""

from __future__ import annotations

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from harness import note

SCRIPTS = Path(__file__).resolve().parents[1] / "contenders"
TORCH = "torch==2.13.0"

# Nothing may phone home, look for updates or listen beyond this machine.
OFFLINE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "DO_NOT_TRACK": "true",
    "SCARF_NO_ANALYTICS": "true",
    "DAFT_ANALYTICS_ENABLED": "0",
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
    "NO_ALBUMENTATIONS_UPDATE": "1",
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
    "SPARK_LOCAL_IP": "127.0.0.1",
    "SPARK_LOCAL_HOSTNAME": "localhost",
}


@dataclass(frozen=True)
class Contender:
    """A tool under test. `contenders/with_<name>.py` is how it builds and reads."""

    name: str
    title: str
    # The arguments of each `pip install` in turn. With none, it runs in this interpreter.
    installs: tuple[str, ...] = ()

    @property
    def is_peer(self) -> bool:
        return bool(self.installs)

    def python(self, work: Path) -> Path:
        return work / "environments" / self.name / "bin/python" if self.is_peer else Path(sys.executable)

    def variables(self, work: Path) -> dict[str, str]:
        own = {
            "PYTHONPATH": str(SCRIPTS),  # for the workers of Spark and Daft
            "PYSPARK_PYTHON": str(self.python(work)),
            "HF_HOME": str(work / "huggingface"),
        }
        return os.environ | OFFLINE | own

    def install(self, work: Path) -> None:
        """Make the environment, unless it was already made by the same recipe."""
        python = self.python(work)
        stamp = python.parents[1] / "recipe.txt"
        recipe = "\n".join(self.installs)
        if not self.is_peer or (stamp.exists() and stamp.read_text() == recipe):
            return
        note(f"Installing {self.title}")
        subprocess.run([sys.executable, "-m", "venv", "--clear", stamp.parent], check=True)
        for arguments in self.installs:
            pip = [python, "-m", "pip", "install", "--quiet", "--use-pep517", "--no-warn-conflicts"]
            subprocess.run([*pip, *arguments.split()], check=True)
        stamp.write_text(recipe)


# Mosaic and LitData ask for torchvision, which they do not need here and which would replace torch with
# a CUDA build. So their other requirements are spelled out.
CONTENDERS = (
    Contender("imgparquet", "imgparquet"),
    Contender(
        "petastorm",
        "Petastorm with Spark",
        (
            "petastorm==0.13.1 pyspark==3.5.10 pyarrow==14.0.2 numpy==1.26.4 pandas<3 setuptools<81 "
            "opencv-python-headless==4.11.0.86 pillow",
        ),
    ),
    Contender("datasets", "Hugging Face datasets", ("datasets==5.2.0 pillow",)),
    Contender("lance", "Lance", ("pylance==14.0.2 pillow",)),
    Contender(
        "mosaic",
        "Mosaic Streaming",
        (
            f"{TORCH} numpy<2.2 pillow psutil tqdm brotli python-snappy zstd<2 xxhash<4 catalogue<3 "
            "transformers<5",
            "--no-deps mosaicml-streaming==0.13.0",
        ),
    ),
    Contender(
        "litdata",
        "LitData",
        (
            f"{TORCH} numpy pillow tqdm lightning-utilities filelock boto3 requests tifffile obstore",
            "--no-deps litdata==0.2.76",
        ),
    ),
    Contender("daft", "Daft", ("daft==0.7.26 numpy pillow",)),
    Contender("folder", "Image folder with a DataLoader", (f"{TORCH} numpy pillow",)),
    Contender("limit", "Limit: decoders alone; np.memmap"),
)

IMG2DATASET = Contender("img2dataset", "img2dataset", ("img2dataset==1.47.0",))

# FFCV compiles against Debian's libturbojpeg0-dev and libopencv-dev, with pkg-config and g++.
CROPPING_PEERS = (
    Contender(
        "ffcv",
        "FFCV",
        (
            f"{TORCH} numba opencv-python-headless psutil tqdm terminaltables pytorch_pfn_extras fastargs "
            "assertpy setuptools wheel pillow",
            "--no-deps --no-build-isolation ffcv",
        ),
    ),
    Contender("dali", "DALI", ("nvidia-dali-cuda120 numpy",)),
)
