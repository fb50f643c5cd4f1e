"""A build's own folder, where its plan, staged files and receipts wait for the commit."""

import json
import os
import re
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from imgparquet._format.snapshot import Snapshot, latest_snapshot
from imgparquet._fs.folder import Folder
from imgparquet._fs.names import METADATA
from imgparquet.errors import NotFoundError

_FOLDER_NAME = re.compile(r"build-([0-9a-f]{16})")


@dataclass(frozen=True)
class Workspace:
    folder: Folder  # the dataset's
    id: str

    def name(self, file: str = "") -> str:
        return f"{METADATA}/build-{self.id}/{file}".rstrip("/")

    @property
    def plan_file(self) -> Folder:
        return self.folder.child(self.name("plan.json"))

    def read_plan(self) -> dict[str, Any] | None:
        """Return what `new_workspace` recorded, or None if the build was cut off before that, or is gone."""
        return self._read_json("plan.json")

    def leave_receipt(self, task: str, receipt: dict[str, Any]) -> dict[str, Any]:
        """Return the task's receipt. If the task ran twice, that is the first, though either would do."""
        file, data = f"receipt-{task}.json", json.dumps(receipt).encode()
        if not self.folder.create_loosely(self.name(file), data):
            if first := self._read_json(file):
                return first
            self.folder.write(self.name(file), data)
        return receipt

    def drop_receipt(self, task: str) -> None:
        self.folder.remove(self.name(f"receipt-{task}.json"))

    def receipts(self, stage: str) -> dict[int, dict[str, Any]]:
        pattern = re.compile(rf"receipt-{stage}-(\d+)\.json")
        matches = [
            match for entry in self.folder.entries(self.name()) if (match := pattern.fullmatch(entry.name))
        ]
        found = self.folder.each(self._read_json, [match[0] for match in matches])
        return {int(match[1]): receipt for match, receipt in zip(matches, found, strict=True) if receipt}

    def last_active(self) -> float:
        """Return when the build last wrote anything, in seconds since 1970."""
        # The folder's own time counts, since it is made a moment before the plan is written.
        entries = [*self.folder.entries(self.name()), self.folder.stat(self.name())]
        if newest := max((entry.modified for entry in entries if entry), default=0):
            return newest
        plan = self.read_plan()  # this filesystem keeps no times
        return datetime.fromisoformat(plan["started"]).timestamp() if plan else time.time()

    def remove(self) -> None:
        # The plan goes first, so that what a crash leaves of the folder is never resumed.
        self.folder.remove(self.name("plan.json"))
        self.folder.remove_tree(self.name())

    def _read_json(self, file: str) -> dict[str, Any] | None:
        try:
            return json.loads(self.folder.read(self.name(file)))
        # A filesystem with no atomic create can be left with half a file.
        except (NotFoundError, ValueError):
            return None


def new_id() -> str:
    return os.urandom(8).hex()


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def new_workspace(folder: Folder, plan: dict[str, Any]) -> Workspace:
    workspace = Workspace(folder, new_id())
    folder.check_may_delete(workspace.name())
    folder.write(workspace.name("plan.json"), json.dumps({**plan, "started": now()}).encode())
    return workspace


def workspaces_in(folder: Folder) -> list[Workspace]:
    matches = (_FOLDER_NAME.fullmatch(entry.name) for entry in folder.entries(METADATA))
    found = [match for match in matches if match]
    links = folder.links(METADATA) if found else set()
    return [Workspace(folder, match[1]) for match in found if match[0] not in links]


def unfinished_builds(folder: Folder) -> list[dict[str, Any]]:
    """Describe the builds that may yet commit."""
    workspaces = workspaces_in(folder)
    latest = latest_snapshot(folder) if workspaces else None
    return [
        {
            "id": workspace.id,
            "started": plan["started"],
            "last_active": datetime.fromtimestamp(workspace.last_active(), UTC).isoformat(timespec="seconds"),
            "tasks_done": len(workspace.receipts("write")),
            "tasks": plan["tasks"],
        }
        for workspace in workspaces
        if not is_settled(workspace.id, latest) and (plan := workspace.read_plan())
    ]


def is_settled(build_id: str, latest: Snapshot | None) -> bool:
    """Whether the build or edit has committed, or never can."""
    return latest is not None and (
        build_id in latest.abandoned
        or build_id in latest.finished
        or any(b.id == build_id for b in latest.builds)
    )
