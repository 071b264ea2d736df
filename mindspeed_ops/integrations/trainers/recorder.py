"""Keeps this process's record in the launcher's folder, or prints it at the end if there is no such folder."""

from __future__ import annotations

import json
import operator
import os
import sys
import threading
import uuid
from multiprocessing.util import Finalize
from pathlib import Path

from ..._core import tally
from ..transformers._automatic import Patcher
from .summary import Record, summarise
from .variables import RECORDS

# A process that is killed loses the counts of at most this long.
SECONDS_BETWEEN_WRITES = 3
# Finalizers below zero run after the children are joined, and unlike atexit's also in multiprocessing's workers.
EXIT_PRIORITY = -1


def _is_empty(record: Record) -> bool:
    return not (record["models"] or record["kernels"] or record["fallbacks"])


def read_records(folder: Path) -> list[Record]:
    return [json.loads(file.read_text(encoding="utf-8")) for file in sorted(folder.glob("*.json"))]


class Recorder:
    def __init__(self, patcher: Patcher) -> None:
        self._patcher, self._pid = patcher, 0
        self._last: Record | None = None
        patcher.on_call = self._on_call

    def __enter__(self) -> Recorder:
        self._start()
        return self

    def __exit__(self, *_: object) -> None:
        self._finish(prints=False)
        self._at_exit.cancel()
        self._last = self.record()

    def record(self, is_current: bool = True) -> Record:
        """Another thread must not walk the models, and takes the accounts as their last calls left them."""
        kernels, operators, fallbacks = map(operator.sub, tally.counts(), self._counts_before)
        return self._last or {
            "models": self._patcher.accounts(is_current),
            "kernels": kernels,
            "operators": list(operators),
            "fallbacks": fallbacks,
        }

    def _start(self) -> None:
        self._pid, self._name, self._lock, self._ended = os.getpid(), uuid.uuid4(), threading.Lock(), threading.Event()
        self._counts_before = tally.counts()
        self._at_exit = Finalize(None, self._finish, exitpriority=EXIT_PRIORITY)
        if os.environ.get(RECORDS):
            threading.Thread(target=self._keep_writing, name="mindspeed_ops records", daemon=True).start()

    def _on_call(self, has_news: bool) -> None:
        # A forked child has its parent's counts, and none of its threads.
        is_forked = self._pid != os.getpid()
        if is_forked:
            self._start()
        if has_news or is_forked:
            self._write(self.record(is_current=False))

    def _keep_writing(self) -> None:
        while not self._ended.wait(SECONDS_BETWEEN_WRITES):
            self._write(self.record(is_current=False))

    def _write(self, record: Record, is_last: bool = False) -> bool:
        """False if the folder cannot be reached, as from another machine. That must not end the training."""
        if not (folder := os.environ.get(RECORDS)) or _is_empty(record):
            return False
        draft = Path(folder, f"{self._name}.draft")
        try:
            with self._lock:
                if is_last or not self._ended.is_set():
                    draft.write_text(json.dumps(record), encoding="utf-8")
                    draft.replace(draft.with_suffix(".json"))
        except OSError:
            return False
        return True

    def _finish(self, prints: bool = True) -> None:
        self._ended.set()
        record = self.record()
        if not self._write(record, is_last=True) and prints and not _is_empty(record):
            print(summarise([record]), file=sys.stderr, flush=True)
