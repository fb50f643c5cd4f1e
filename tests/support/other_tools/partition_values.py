"""Rows whose keys are hard to spell as folder names, for every tool that reads them back."""

_VALUES = ["café", "日本 語", "cafe\u0301", "Cat", "cat", "CAT", "cAt"]
_VALUES += ["a b", "a+b", "a%20b", "50%", "a/b", "a=b", "..", "ends ", "ends.", "two\nlines"]
_VALUES += ["#?*:\\<>|\"'[]{}^", "NULL", "null", "a._COPYING_", None]
AWKWARD_ROWS = [{"id": number, "my clé": value} for number, value in enumerate(_VALUES)]
DOUBTFUL_ROWS = [{"id": 0, "_key": ""}, {"id": 1, "_key": "a"}]
