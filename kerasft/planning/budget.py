"""Holds a model to its devices' memory: refuses what will not fit, and explains what did not."""

import contextlib
from collections.abc import Callable, Iterator

import jax

from kerasft._internal.errors import InputError, OutOfMemoryError, is_out_of_memory
from kerasft.distribution import hosts
from kerasft.planning import advice, machine, report
from kerasft.planning.search import Plan

OVERRIDE = "To try anyway, give --no-check-memory, or from_preset(check_memory=False)."


def require_fit(plan: Plan, python: bool = True) -> None:
    if not plan.fits:
        remedies = advice.remedies(plan.work, plan.hardware)
        raise OutOfMemoryError(
            f"A step of {plan.work.longest:,}-token rows does not fit on {plan.hardware}, even "
            f"with {report.settings(plan)}.\n{report.memory(plan)}\n"
            f"{report.advice(remedies, python)}\n{OVERRIDE}"
        )
    if plan.split.offloads:
        with hosts.failing_together():
            _require_room_to_offload(plan)


def _require_room_to_offload(plan: Plan) -> None:
    needed = plan.offloaded_bytes * plan.hardware.devices // plan.hardware.hosts
    if needed > (memory := machine.host_bytes()):
        raise OutOfMemoryError(
            f"A step of {plan.work.longest:,}-token rows fits on {plan.hardware} only by "
            f"offloading {report.size(needed)} of activations to the host, which has "
            f"{report.size(memory)} of memory. Give a lower --max-length, or use more hosts. "
            f"{OVERRIDE}"
        )


def room_to_save(needed: int) -> str | None:
    """What is wrong, if this host's memory cannot hold that much of a checkpoint."""
    if needed <= (memory := machine.host_bytes()):
        return None
    return (
        f"A checkpoint is copied to the host before it is written, which takes "
        f"{report.size(needed)}, and this host has {report.size(memory)} of memory. Train an "
        "adapter, or choose an optimizer with less state, such as adamw_8bit."
    )


def require_room_to_save(needed: int) -> None:
    with hosts.failing_together():
        if fault := room_to_save(needed):
            raise OutOfMemoryError(f"{fault} {OVERRIDE}")


@contextlib.contextmanager
def explaining(latest_plan: Callable[[], Plan | None], fix: str = "") -> Iterator[None]:
    """Turns the runtime's own report of exhausted memory into one that a user can act on."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, MemoryError, ValueError) as error:
        said = str(error).strip().partition("\n")[0][:300]
        if isinstance(error, InputError) or not is_out_of_memory(error):
            raise
        lines = [f"A device ran out of memory ({said or 'the host refused an allocation'})."]
        if plan := latest_plan():
            remedies = (
                advice.leaner(plan) if plan.fits else advice.remedies(plan.work, plan.hardware)
            )
            lines += [f"The step ran with {report.settings(plan)}.", report.memory(plan)]
            lines.append(report.advice(remedies, python=True, sure=not plan.fits))
        else:
            lines.append(fix or "`kerasft plan` shows what this model needs, and what would fit.")
        lines.append("Check too that no other program or model holds the device's memory.")
        raise OutOfMemoryError("\n".join(lines)) from error
