from collections.abc import Callable
from typing import Any

# How a Dataset shows itself in a notebook. That takes code from a layer above, so the package's root sets it.
dataset_html: Callable[[Any], str]
