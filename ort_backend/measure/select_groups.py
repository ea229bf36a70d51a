"""Decides, from what each group saves in each setting, which ones to leave out."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import TypeVar

Group = TypeVar("Group", bound=Hashable)
Shares = Mapping[Group, Sequence[float]]
"""The share of the whole model's time that each group saves, on each workload. A loss is negative."""

_LOSS_WEIGHT = 2
"""A user minds a loss more than they value a gain."""


def sure_saving_us(stock_us: Sequence[float], fused_us: Sequence[float], margin: float) -> float:
    """From paired rounds: the lesser of what the best rounds and two pairs in three show, and 0 in doubt.

    Other work only ever adds time, which spares the best rounds, and drift hits both runs of a pair alike.
    """
    best = min(stock_us) - min(fused_us)
    savings = sorted((a - b for a, b in zip(stock_us, fused_us, strict=True)), reverse=best < 0)
    paired = savings[len(savings) // 3]
    lesser = min(best, paired, key=abs)
    return lesser if best * paired > 0 and abs(lesser) > margin * min(*stock_us, *fused_us) else 0.0


def losers(shares: Shares[Group]) -> dict[Group, int]:
    """Those that lose on balance, and then enough more that no workload loses, each with where it lost."""
    lost = {group: own.index(min(own)) for group, own in shares.items() if _balance(own) < 0}
    while kept := {group: own for group, own in shares.items() if group not in lost}:
        totals = list(map(sum, zip(*kept.values(), strict=True)))
        worst = totals.index(min(totals))
        if totals[worst] >= 0:
            break
        lost |= dict.fromkeys(making_up(kept, worst, -totals[worst]), worst)
    return lost


def making_up(shares: Shares[Group], at: int, deficit: float) -> list[Group]:
    """Groups whose losses on one workload add up to `deficit`: first those that gain least elsewhere."""
    losing = [group for group, own in shares.items() if own[at] < 0]
    chosen = []
    for group in sorted(losing, key=lambda group: _balance(shares[group]) / -shares[group][at]):
        if deficit <= 0:
            break
        chosen.append(group)
        deficit += shares[group][at]
    return chosen


def _balance(shares: Sequence[float]) -> float:
    return sum(share * (_LOSS_WEIGHT if share < 0 else 1) for share in shares)
