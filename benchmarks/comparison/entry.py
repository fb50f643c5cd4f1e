"""One contender on one workload: runs its script, and keeps what was measured."""

from __future__ import annotations

import json
import os
import shutil
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import harness
import numpy as np
from comparison.environments import SCRIPTS, Contender
from contenders.common import Job
from reference import check_rows, reference_folder


@dataclass
class Result:
    setting: str
    rates: list[float]  # rows per second
    peak_memory: int
    cost: float  # seconds that one more run would take

    @property
    def rate(self) -> harness.Samples:
        return harness.Samples(self.rates)


class Entry:
    def __init__(self, contender: Contender, workload: harness.Workload, work: Path) -> None:
        self.contender, self.workload, self._work = contender, workload, work
        self.results: dict[str, Result] = {}
        self.versions = ""
        self.failure = ""
        self._scratch = work / "peers" / f"{contender.name}-{workload.name}"
        self._scratch.mkdir(parents=True, exist_ok=True)
        # Two contenders read something that they did not write.
        given = {"folder": workload.folder, "limit": reference_folder(workload)}
        self._output = self._scratch / "dataset"
        self.dataset = given.get(contender.name, self._output)

    def first_round(self) -> None:
        """Find the fastest settings, check the rows, and take the measurements that are made once."""
        try:
            offer = self._call("describe")[0]
            self.versions = offer["versions"]
            if offer["build"]:
                build = self._keep_fastest("build", offer["build"])
                if build.setting != offer["build"][-1]:
                    # The winner's dataset is the one to read and check.
                    build.rates += self._run("build", build.setting).rates
            self._keep_fastest("read", offer["read"])
            self.results["cold read"] = self._run("cold read", self.results["read"].setting)
            with np.load(self._scratch / "rows.npz") as rows:
                check_rows(self.workload, rows["signatures"], rows["labels"])
            if offer["single rows"]:
                self.results["single rows"] = self._run("single rows", "")
        except RuntimeError as error:
            self._fail(error)

    def builder(self) -> Callable[[], float]:
        """Return a function that builds once with the first setting, and gives the rows per second."""
        setting = self._call("describe")[0]["build"][0]
        return lambda: self._run("build", setting).rates[0]

    def can_repeat(self, task: str) -> bool:
        return task in self.results

    def measure(self, task: str) -> None:
        if self.can_repeat(task):
            try:
                self.results[task].rates += self._run(task, self.results[task].setting).rates
            except RuntimeError as error:
                self._fail(error)

    def _keep_fastest(self, task: str, settings: list[str]) -> Result:
        tried = [self._run(task, setting) for setting in settings]
        self.results[task] = max(tried, key=lambda result: result.rate.median)
        return self.results[task]

    def _fail(self, error: RuntimeError) -> None:
        """Withdraw the figures, but let the other contenders finish."""
        harness.note(f"{self.contender.title} failed on {self.workload.name}: {error}")
        self.failure = str(error).strip().splitlines()[-1][-200:]
        self.results.clear()

    def _run(self, task: str, setting: str) -> Result:
        start = time.perf_counter()
        if task == "build":
            shutil.rmtree(self._output, ignore_errors=True)
        os.sync()  # so that nobody pays for the writes of the run before
        set_cache = harness.evict if task == "cold read" else harness.warm
        set_cache(self.workload.folder if task == "build" else self.dataset)
        rate, run = self._call(task, setting)
        harness.note(f"{self.workload.name} {task:11} {rate:12,.0f} rows/s  {self.contender.name}  {setting}")
        return Result(setting, [rate], run.peak_memory, time.perf_counter() - start)

    def _call(self, task: str, setting: str = "") -> tuple[Any, harness.Run]:
        load = self.workload
        job = Job(str(load.folder), str(self.dataset), load.size, load.color, load.shape, load.batch_size)
        request = json.dumps({"task": task, "setting": setting, "job": asdict(job), "rows": load.rows})
        command = [self.contender.python(self._work), SCRIPTS / f"with_{self.contender.name}.py", request]
        run = harness.run(command, cwd=self._scratch, env=self.contender.variables(self._work))
        return json.loads((self._scratch / "answer.json").read_text()), run
