"""What filesystems, file managers and version control leave in a folder that its user takes for empty."""

_NAMES = {
    *("lost+found", "thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r", "__macosx"),
    *("$recycle.bin", "system volume information"),
    *("@eadir", "@recycle", "@recently-snapshot", "#recycle", "#snapshot", "~snapshot"),
}


def is_housekeeping(name: str) -> bool:
    # Some tools read a Parquet file even if its name is hidden. "._" holds macOS's attributes of another file.
    is_hidden = name.startswith("._") or (name.startswith(".") and not name.lower().endswith(".parquet"))
    return is_hidden or name.lower() in _NAMES
