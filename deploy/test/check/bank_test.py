"""The checker accepts a right stream, and rejects each kind of wrong one."""

import unittest
from typing import Any

from bank import ACCOUNTS, COUNTER, Bank, Violation

Line = dict[str, Any]


def account(number: int, balance: int, transfers: int, version: str = "2") -> Line:
    row = {"id": number, "balance": balance, "transfers": transfers}
    return {"type": "update", "table": ACCOUNTS, "row": row, "version": version}


def counter(transfers: int) -> Line:
    row = {"id": 0, "transfers": transfers}
    return {"type": "update", "table": COUNTER, "row": row, "version": "2"}


def progress(version: str) -> Line:
    return {"type": "progress", "version": version}


def resync(table: str, reason: str = "initial") -> Line:
    return {"type": "resync", "table": table, "reason": reason}


SNAPSHOT = [
    resync(ACCOUNTS),
    resync(COUNTER),
    *(line | {"type": "row"} for line in (account(0, 0, 0), account(1, 0, 0), counter(0))),
    progress("1"),
]
DEBIT, CREDIT, COUNT = account(0, -5, 1), account(1, 5, 1), counter(1)


def replay(lines: list[Line]) -> Bank:
    bank = Bank()
    for line in SNAPSHOT + lines:
        bank.apply(line)
    return bank


class BankTest(unittest.TestCase):
    def test_a_transfer_counts_at_its_progress(self) -> None:
        self.assertEqual(replay([DEBIT, CREDIT, COUNT]).transfers, 0)
        self.assertEqual(replay([DEBIT, CREDIT, COUNT, progress("2")]).transfers, 1)

    def test_wrong_streams_are_rejected(self) -> None:
        for complaint, lines in [
            ("balances add up", [DEBIT, COUNT, progress("2")]),
            ("different moments", [DEBIT, CREDIT, progress("2")]),
            ("version fell", [progress("0")]),
            ("never wrote", [{"type": "truncate", "table": ACCOUNTS}]),
            ("Ordered", [DEBIT, DEBIT]),
            ("Ordered", [counter(2)]),
            ("Complete", [progress("2"), DEBIT]),
            ("No resync", [resync(ACCOUNTS, "reseeded")]),
            ("No resync", [resync(COUNTER)]),
        ]:
            with self.subTest(lines), self.assertRaisesRegex(Violation, complaint):
                replay(lines)
