"""Say whether training will fit, with which settings, and what would. Loads no weights."""

import json
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from kerasft._internal import disk, files
from kerasft._internal.notices import count, notify, row_lengths
from kerasft.cli import parsing
from kerasft.cli.parsing import OWN
from kerasft.recipes.choosing import command_for
from kerasft.recipes.settings import FIELDS, HOSTS
from kerasft.recipes.values import Switch, Text, setting


@dataclass(frozen=True)
class Arguments(parsing.Arguments):
    takes = FIELDS.keys() - set(HOSTS)
    optional, takes_config = ("data", "output_dir"), True
    command: str | None = setting(
        OWN,
        Literal["sft", "pretrain", "dpo", "grpo", "distill", "classify", "reward"],
        "NAME",
        "the command to plan, such as classify (default: the one that has these flags)",
    )
    json: bool = setting(OWN, Switch, "", "print one JSON object", False)
    compile: bool = setting(
        OWN, Switch, "", "ask the GPU's compiler too; needs the cuda extra, but no GPU", False
    )
    dump_hlo: str | None = setting(OWN, Text, "FILE", "compile, and keep the optimized program")


def run(arguments: Arguments) -> None:
    settings = arguments.settings()
    settings = replace(
        settings, command=arguments.command or command_for(settings, arguments.config)
    )
    from kerasft.data import defaults
    from kerasft.data.layouts import COMPARED
    from kerasft.planning import hardware
    from kerasft.recipes import jobs, launch, preparation, training

    target = None
    if settings.hardware or settings.devices or settings.device_memory:
        target = hardware.named(settings.hardware, settings.devices, settings.device_memory)
        os.environ["JAX_PLATFORMS"] = "cpu"  # This machine's accelerator may be busy.
    preset = preparation.open_preset(settings)
    settings = preparation.for_training(settings, preset)
    steps: tuple[int | None, int | None] = settings.max_steps, None
    data = preparation.load_data(settings, preset)[0] if settings.data else None
    if data and settings.command == "sft" and data.corpus.kind in COMPARED:
        settings = replace(settings, command="dpo")
    settings = preparation.resolved(settings, preset, [data] if data else [])
    if data:
        notify(data.summary())
        shape, encoder_length = data.shape, data.encoder_length
        steps = training.length_of(settings, data)[1], len(data)
        if settings.streaming:
            total = steps[0] if settings.max_steps or settings.max_tokens else None
            steps = total, total
    else:
        length = settings.max_length or min(defaults.LONGEST_ROW, preset.spec.context_length)
        preset.spec.require_length(length)
        length *= 1 + jobs.of(settings).compares  # A row holds both sides.
        shape = (
            settings.batch_size or defaults.LARGEST_BATCH,
            settings.gradient_accumulation_steps,
            length,
        )
        encoder_length = length * (len(preset.spec.input_prefixes) - 1)
    launch.start(settings)
    from kerasft.planning import advice, budget, memory, report, search
    from kerasft.recipes import compiling, space
    from kerasft.recipes import plan as planning

    is_here = target is None
    target = target or planning.here(settings)
    work = planning.work_for(settings, preset, target, shape, encoder_length, data)
    plan = search.choose(work, target)
    remedies = [] if plan.fits else advice.remedies(work, target)
    needs = space.for_training(settings, preset, work, *steps)
    compiled = None
    if arguments.compile or arguments.dump_hlo:
        program = compiling.compiled_step(settings, preset, plan)
        compiled = compiling.bytes_per_device(program)
        if arguments.dump_hlo:
            files.write_text(Path(arguments.dump_hlo).expanduser(), program.as_text() or "")
    if arguments.json:
        changes = [
            {"changes": [change.flags for change in each.changes]} | report.as_json(each.plan)
            for each in remedies
        ]
        more: dict[str, object] = {"would_fit": changes, "disk": space.as_json(needs, is_here)}
        more |= {"compiled_bytes_per_device": compiled} if compiled else {}
        print(json.dumps(report.as_json(plan) | more))
        return
    total, trained = (sum(t.size for t in work.tensors if t.trains >= n) for n in (0, 1))
    print(f"{settings.model}: {trained:,} of {total:,} parameters train, in {work.compute_dtype}.")
    lengths = row_lengths((encoder_length, work.length))
    rows = "up to " * bool(work.generated) + count(work.batch_size * work.accumulation_steps, "row")
    print(f"A step has {rows} of {lengths} tokens, on {target}.")
    if work.generated:
        at_once = min(memory.replies_at_once(work, plan.split.mesh, target)[0], work.generated[0])
        print(f"It first writes {count(work.generated[0], 'completion')}, {at_once:,} at a time.")
    print(f"Settings: {report.settings(plan)}.\n{report.memory(plan)}")
    if compiled:
        print(f"The compiler's own figure is {report.size(compiled)} per device.")
    print(f"Host memory: {report.size(plan.host_bytes)} while a checkpoint is saved.")
    print(space.as_text(needs, is_here))
    short = [each for each in disk.disks([*needs.values()]) if is_here and not each.fits]
    for each in short:
        print(f"The disk of {each.needs[0].folder} is too small. {each.advice}")
    if fault := is_here and budget.room_to_save(plan.host_bytes):
        print(fault)
    if not plan.fits:
        print(f"It does not fit. {report.advice(remedies)}")
    elif not (short or fault):
        print("It fits.")
