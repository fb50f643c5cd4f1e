"""What tests share: helpers, servers, and the scripts that they run in other processes."""

from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
ROOT = TESTS.parent
SCRIPTS = TESTS / "support/scripts"
