from collections.abc import Callable
from typing import Any

# How a Dataset shows itself. That takes code from a layer above, so the package's root sets these.
dataset_html: Callable[[Any], str]
contact_sheet: Callable[..., Any]
