"""Where a YOLO set keeps its images, and what its classes are called: data.yaml, obj.data or classes.txt.

A path in those files was true on the machine that wrote it, so each is also looked for beside the file.
"""

import posixpath
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from imgparquet._fs.names import is_hidden, is_image
from imgparquet._sources.detection.file_names import tidy_path
from imgparquet._sources.detection.tree import Tree, joined
from imgparquet._sources.fetching import File
from imgparquet._sources.labels.image_labels import is_split_name
from imgparquet._text import INTEGER, some_of
from imgparquet.errors import SourceError

CLASS_FILE = re.compile(r"(classes\.txt|.*\.names|_darknet\.labels)", re.IGNORECASE)
_ANY_YAML = r".*\.ya?ml"
# The files that may describe a set, the most telling first.
_DESCRIPTIONS = (r"data(set)?\.ya?ml", _ANY_YAML, r".*\.data", CLASS_FILE.pattern)
_ABSOLUTE = re.compile(r"([A-Za-z]:)?/")
_SPLIT_KEY = re.compile(r"(mini)?(train|val|test)[a-z]*([-_]?dev|\d*)", re.IGNORECASE)
_NOTHING = ("", "~", "null", "Null", "NULL", "None")
_NO_SIZE = -1


@dataclass
class YoloLayout:
    tree: Tree
    folder: str  # of the file that describes the set
    name: str  # of that file, for messages
    path: str = ""
    splits: dict[str, list[str]] = field(default_factory=dict)  # the folders or lists of each
    name_of: dict[int, str] = field(default_factory=dict)
    has_key_points: bool = False

    def images_of(self, entry: str) -> list[File] | None:
        """Return the images of a folder or list, or None if it does not exist. See `exists`."""
        if not entry.lower().endswith(".txt"):
            folder = self._find(entry, self.tree.is_folder)
            return None if folder is None else self.tree.under(folder)
        if (name := self._find(entry, self.tree.file)) is None:
            return None
        folders: dict[str, dict[str, File]] = {}
        files = []
        for line in filter(None, map(str.strip, self.text_of(name).splitlines())):
            folder, last = posixpath.split(path := tidy_path(line.strip('"')))
            if folder not in folders:
                found = self._find(folder, lambda name: any(map(is_image, self.tree.inside(name))), name)
                folders[folder] = {} if found is None else self.tree.inside(found)
            files.append(folders[folder].get(last) or File(path, _NO_SIZE))
        return files

    def text_of(self, name: str) -> str:
        file = self.tree.file(name)
        assert file is not None
        return self.tree.text_of(file)

    def read_names(self, entry: str) -> None:
        if (name := self._find(entry, self.tree.file)) is None:
            raise SourceError(
                f"{self.name} has its class names in {entry!r}, which does not exist. Mend that line."
            )
        self.name_of = dict(enumerate(filter(None, map(str.strip, self.text_of(name).splitlines()))))

    def _find(self, entry: str, is_there: Callable[[str], object], named_in: str | None = None) -> str | None:
        entry, path = tidy_path(entry), tidy_path(self.path)
        whole = posixpath.normpath(entry if _ABSOLUTE.match(entry) else f"{path}/{entry}")
        parts = [part for part in whole.split("/") if part not in ("", ".", "..")]
        # Without its split, "test/images" would be all images, and "images/val" is not any folder named val.
        is_pair = len(parts) > 1 and "images" in parts[-2:] and any(map(is_split_name, parts[-2:]))
        endings = ["/".join(parts[start:]) for start in range(max(1, len(parts) - is_pair))]
        as_written = self.tree.from_top(whole) if _ABSOLUTE.match(whole) else joined(self.folder, whole)
        beside = [joined(self.folder, ending) for ending in endings]
        # Roboflow writes "../train/images" for a folder beside the file.
        places = [beside[0], as_written, *beside] if entry.startswith("../") else [as_written, *beside]
        if not _ABSOLUTE.match(entry):
            places.append(joined(self.folder, entry))
            if named_in:
                places.insert(0, joined(posixpath.dirname(named_in), entry))
        tidied = dict.fromkeys(posixpath.normpath(f"/{place.lstrip('/')}")[1:] for place in places)
        return next(filter(is_there, filter(None, tidied)), "" if "" in tidied and is_there("") else None)


def exists(image: File) -> bool:
    """A list may name an image that is missing."""
    return image.size != _NO_SIZE


def read_layout(tree: Tree) -> YoloLayout:
    file = (
        tree.file(tree.start)
        or _description_among(tree.inside(tree.start).values(), tree)
        or _description_among(tree.under(tree.start), tree)
    )
    if file is None:
        return YoloLayout(tree, tree.start, repr(tree.url_of(tree.start)))
    folder, last = posixpath.split(file.name)
    layout = YoloLayout(tree, folder, repr(tree.url_of(file.name)))
    if CLASS_FILE.fullmatch(last):
        layout.read_names(last)
        if file.name != tree.start:  # it was searched for, and Roboflow keeps one in each split
            layout.folder = tree.start
        elif posixpath.basename(folder).lower() == "labels":  # where LabelImg keeps it
            layout.folder = posixpath.dirname(folder)
    elif last.lower().endswith(".data"):
        lines = (line.partition("=") for line in tree.text_of(file).splitlines())
        _read_entries(layout, {key.strip(): value.partition(" #")[0].strip() for key, _, value in lines})
    else:
        _read_yaml(layout, tree.text_of(file))
    return layout


def _description_among(files: Iterable[File], tree: Tree) -> File | None:
    visible = [file for file in files if not is_hidden(file.name.removeprefix(tree.start))]
    for pattern in _DESCRIPTIONS:
        found = [file for file in visible if re.fullmatch(pattern, posixpath.basename(file.name), re.I)]
        if pattern == _ANY_YAML:
            found = [file for file in found if describes_yolo(tree.text_of(file))]
        if len(set(map(tree.text_of, found))) > 1:
            raise SourceError(
                f"{tree.url_of(tree.start)!r} holds several descriptions of a set: "
                f"{some_of(sorted(tree.url_of(file.name) for file in found))}. Give one of them."
            )
        if found:
            return found[0]
    return None


def describes_yolo(text: str) -> bool:
    keys = {key.lower() for key in re.findall(r"""^[\ufeff "']*(\w+)["' ]*:""", text, re.MULTILINE)}
    return bool(keys & {"names", "nc"}) and (any(map(is_split_name, keys)) or "path" in keys)


def _read_yaml(layout: YoloLayout, text: str) -> None:
    """Only the file's outline is composed. Nothing is constructed or run, and a class named "no" stays text."""
    import yaml

    try:
        top = yaml.compose(text.replace("\t", "  "), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", error)
        line = mark.line if mark else text.count("\n", 0, getattr(error, "position", 0))
        raise SourceError(
            f"{layout.name}, line {line + 1}: this is not valid YAML ({problem}). Mend it."
        ) from None

    def fault(node: Any, what: str) -> SourceError:
        return SourceError(f"{layout.name}, line {node.start_mark.line + 1 if node else 1}: {what}.")

    def scalar(node: Any) -> str:
        if not isinstance(node, yaml.ScalarNode):
            raise fault(node, "expected one name or path here, not a list or a mapping")
        return node.value.strip()

    if not isinstance(top, yaml.MappingNode):
        raise fault(top, "expected keys such as train, val and names")
    entries: dict[str, Any] = {}
    for key, node in ((scalar(key), node) for key, node in top.value):
        if isinstance(node, yaml.ScalarNode):
            entries[key] = "" if node.value in _NOTHING else node.value
        elif key.lower() == "names":
            pairs = node.value if isinstance(node, yaml.MappingNode) else enumerate(node.value)
            for label, name in pairs:
                number = str(label) if isinstance(label, int) else scalar(label)
                if not INTEGER.fullmatch(number) or int(number) in layout.name_of:
                    raise fault(name, "names must give each class a number of its own, as in '0: cat'")
                layout.name_of[int(number)] = scalar(name)
        elif isinstance(node, yaml.SequenceNode) and (_SPLIT_KEY.fullmatch(key) or key == "kpt_shape"):
            entries[key] = list(map(scalar, node.value))
    _read_entries(layout, entries)
    if not layout.splits:
        raise fault(top, "no split has images. Add a line such as 'train: images/train'")


def _read_entries(layout: YoloLayout, entries: dict[str, Any]) -> None:
    lower = {key.lower(): value for key, value in entries.items()}
    layout.path, layout.has_key_points = lower.get("path", ""), bool(lower.get("kpt_shape"))
    if names := lower.get("names"):
        layout.read_names(names)
    count = lower.get("nc") or lower.get("classes") or ""
    if not layout.name_of and re.fullmatch("[0-9]{1,5}", count):
        layout.name_of = {number: str(number) for number in range(int(count))}
    for key, value in entries.items():
        # CVAT names a list after each subset, whatever that is called.
        is_list = key.lower() not in ("names", "download") and str(value).lower().endswith(".txt")
        if value and (is_list or _SPLIT_KEY.fullmatch(key) or value == f"images/{key}"):
            layout.splits[key] = [value] if isinstance(value, str) else value
