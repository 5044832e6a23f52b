"""What differs between the training commands: the data that each takes, and its loss."""

from kerasft.recipes.jobs.base import Job, Pretraining
from kerasft.recipes.jobs.classifiers import Classifying, RewardModelling
from kerasft.recipes.jobs.distillation import Distilling
from kerasft.recipes.jobs.grpo import Reinforcing
from kerasft.recipes.jobs.preferences import Preferring
from kerasft.recipes.settings import Settings

_JOBS = {
    "sft": Job,
    "pretrain": Pretraining,
    "dpo": Preferring,
    "grpo": Reinforcing,
    "distill": Distilling,
    "classify": Classifying,
    "reward": RewardModelling,
}


def of(settings: Settings) -> Job:
    return _JOBS[settings.command](settings)
