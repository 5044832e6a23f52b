"""Objectives, chosen with `model.compile(loss=...)`."""

from kerasft.objectives.classification import BradleyTerry
from kerasft.objectives.distillation import Distillation
from kerasft.objectives.grpo import GRPO
from kerasft.objectives.kto import KTO
from kerasft.objectives.next_token import NextToken, TokenLoss
from kerasft.objectives.objective import Objective
from kerasft.objectives.pairs import DPO, IPO, ORPO, PairLoss, SimPO

__all__ = [
    "DPO",
    "GRPO",
    "IPO",
    "KTO",
    "ORPO",
    "BradleyTerry",
    "Distillation",
    "NextToken",
    "Objective",
    "PairLoss",
    "SimPO",
    "TokenLoss",
]
