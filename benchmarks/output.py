"""Saves a run's results as they come, without giving up what the file held until the run has succeeded."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

from fusedformer.benchmarks import files
from fusedformer.benchmarks.results_file import Entry, Results


class Output:
    """The results file of one run of `bench` or `scale`. A `path` of None saves nothing.

    While saving would drop or change an entry that the file held, the run goes to `FILE.partial` beside it instead.
    `resume` goes on from that file if there is one. Both `resume` and `update` keep the entries that are not run again.
    `sweep` marks the file of `scale`, and gives the further keys that it holds.
    """

    def __init__(
        self,
        path: Path | None,
        resume: bool = False,
        update: bool = False,
        sweep: Callable[[Results], dict[str, Any]] | None = None,
    ) -> None:
        self.path, self._sweep = path, sweep
        self.partial = path and path.with_name(f"{path.name}.partial")
        self._held = self._read(path) or Results()
        interrupted = self._read(self.partial)
        self._kept = deepcopy(self._held) if resume or update else Results()
        self.measured = (interrupted or deepcopy(self._held)) if resume else Results()  # The run adds to these.
        self.set_aside = False  # Whether the last save went to `partial`.

    def _read(self, path: Path | None) -> Results | None:
        if path is None or not files.has_content(path):
            return None
        try:
            results = Results.read(path, sweep=bool(self._sweep))
            if not self._sweep and any("length" in entry for entry in results.entries):
                raise ValueError(f"{path} holds the results of `scale`")
        except ValueError as error:
            raise ValueError(f"{error}. It is left as it is: choose another path, or delete the file") from None
        return results

    @property
    def results(self) -> Results:
        """What was measured, in place of or beside the entries that are kept."""
        merged = replace(self.measured if self.measured.device else self._kept, extra=self._kept.extra)
        merged.set_entries(self._kept.entries + self.measured.entries)
        return merged

    def check(self, device: str) -> None:
        """Fail before the run if its results could not be saved, or would be mixed with another device's."""
        for path, results in (self.path, self._kept), (self.partial, self.measured):
            if results.device not in ("", device):
                raise ValueError(f"{path} holds results from {results.device}, and this is {device}")
        if self.path:
            files.check_writable(self.path)
        if self.partial and self._held.entries:
            files.check_writable(self.partial)

    def record(self, workload: str, case: str, providers: list[str], entries: list[Entry]) -> None:
        """Save `entries` in place of these providers' on this case. A provider that was left out loses its old one."""
        self._kept.replace(workload, case, providers, [])
        self.measured.replace(workload, case, providers, entries)
        self.save()

    def save(self, complete: bool = False) -> None:
        """A `complete` run replaces the file's entries, unless one of our providers has newly failed in it."""
        if self.path is None or self.partial is None or not self.measured.entries:
            return
        if not complete and self.path.exists() and not self.path.is_file():
            return  # A pipe takes one document, at the end.
        results = self.results
        succeeded = complete and all(fault in self._held.untimed for fault in self.measured.faults())
        entries = results.entries
        self.set_aside = not succeeded and any(entry not in entries for entry in self._held.rows)
        if self.set_aside:
            self.measured.write(self.partial)
        else:
            results.write(self.path, **(self._sweep(results) if self._sweep else {}))
            self.partial.unlink(missing_ok=True)
