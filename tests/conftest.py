import numpy as np
import pytest
from hypothesis import settings
from PIL import Image

pytest_plugins = ["support.markers", "support.services"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch = pytest.importorskip("torch")
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return request.param


@pytest.fixture
def photos(tmp_path):
    """`photos/cat/cat-000.jpg` and so on: 20 small JPEGs of varying size in each of two class folders."""
    rng = np.random.default_rng(0)
    for label in ("cat", "dog"):
        (tmp_path / "photos" / label).mkdir(parents=True)
        for number in range(20):
            blocks = Image.fromarray(rng.integers(0, 256, (4, 4, 3), dtype=np.uint8))
            blocks.resize((40 + number, 60 - number)).save(
                tmp_path / "photos" / label / f"{label}-{number:03d}.jpg"
            )
    return tmp_path / "photos"
