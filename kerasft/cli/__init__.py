"""The `kerasft` command. Each command imports what it needs when it runs, so help is instant."""

import io
import sys
from collections.abc import Sequence

from kerasft._internal.errors import DivergedError, InputError, explained
from kerasft.cli import (
    chat,
    classify,
    compare,
    demo,
    distill,
    dpo,
    env,
    evaluate,
    export,
    generate,
    grpo,
    inspect,
    parsing,
    plan,
    predict,
    pretrain,
    reward,
    sft,
)
from kerasft.recipes import launch, terminal

_MODULES = (
    *(sft, dpo, grpo, distill, classify, reward, pretrain, inspect, plan, evaluate, predict),
    *(generate, chat, export, compare, env, demo),
)
COMMANDS = {module.__name__.rpartition(".")[2]: module for module in _MODULES}
# These end when their reader does. The others have work to finish, or a status to give.
_ONLY_PRINT = ("inspect", "chat", "predict")


def main(argv: Sequence[str] | None = None) -> int:
    """Gives 0 on success, 2 for a mistake in the input, and 1 if the work itself failed."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    words = sys.argv[1:] if argv is None else argv
    with terminal.outlasted(only_prints=bool(words) and words[0] in _ONLY_PRINT):
        return _run(words)


def _run(words: Sequence[str]) -> int:
    try:
        status = parsing.run(COMMANDS, words)
        sys.stdout.flush()
    except (InputError, DivergedError) as error:
        print(f"error: {error}", file=sys.stderr)
        return launch.leave(2 if isinstance(error, InputError) else 1)
    except terminal.ReaderGone:
        return 0
    except OSError as error:
        print(f"error: {explained(error)}", file=sys.stderr)
        return launch.leave(2)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return launch.leave(130)
    return status
