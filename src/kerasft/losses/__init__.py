"""Objectives, chosen with `model.compile(loss=...)`."""

from kerasft.losses.kto import KTO
from kerasft.losses.next_token import NextToken, TokenLoss
from kerasft.losses.pairs import DPO, IPO, ORPO, PairLoss, SimPO

__all__ = ["DPO", "IPO", "KTO", "ORPO", "NextToken", "PairLoss", "SimPO", "TokenLoss"]
