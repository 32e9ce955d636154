"""Judges the lines of `watchd watch accounts counter`, against the workload of bank.sql."""

from typing import Any

from verdict import Failure

ACCOUNTS, COUNTER = "public.accounts", "public.counter"
Row = dict[str, int]


class Violation(Failure):
    """Its message begins with the name of the promise that was broken."""


class Bank:
    """A consumer's copy."""

    def __init__(self) -> None:
        self.tables: dict[str, dict[int, Row]] = {}
        # As of the last progress. Within one history, versions sort as text.
        self.version = ""
        self.transfers = 0

    def apply(self, line: dict[str, Any]) -> None:
        match line["type"]:
            case "resync":
                self._resync(line["table"], line["reason"])
            case "row":
                self.tables[line["table"]][line["row"]["id"]] = line["row"]
            case "update":
                self._update(line["table"], line["row"], line["version"])
            case "progress":
                self._progress(line["version"])
            case "insert" | "delete" | "truncate":
                raise Violation(f"Consistent: the workload never wrote {line}")

    def _resync(self, table: str, reason: str) -> None:
        if reason != "initial" or table in self.tables:
            raise Violation(f"No resync: {table} got one, for the reason {reason}")
        self.tables[table] = {}

    def _update(self, table: str, row: Row, version: str) -> None:
        if version <= self.version:
            raise Violation(f"Complete: an event at {version} after progress at {self.version}")
        before = self.tables[table][row["id"]]
        if row["transfers"] != before["transfers"] + 1:
            raise Violation(f"Ordered: in {table}, {row} followed {before}")
        self.tables[table][row["id"]] = row

    def _progress(self, version: str) -> None:
        if version < self.version:
            raise Violation(f"Consistent: the version fell from {self.version} to {version}")
        accounts = self.tables[ACCOUNTS].values()
        transfers = self.tables[COUNTER][0]["transfers"]
        if total := sum(account["balance"] for account in accounts):
            raise Violation(f"Consistent: at {version} the balances add up to {total}")
        if sum(account["transfers"] for account in accounts) != 2 * transfers:
            raise Violation(f"Consistent: at {version} the two tables are of different moments")
        self.version, self.transfers = version, transfers
