"""The entry point of `mmsca`: run a command, and turn a failure into one message and an exit code."""

import io
import logging
import signal
import sys
from collections.abc import Sequence

from nnunet_mmmsca.cli import commands
from nnunet_mmmsca.cli.parser import build_parser
from nnunet_mmmsca.discovery import tune_torch
from nnunet_mmmsca.errors import MMSCAError


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    tune_torch()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A cp1252 console has no minus sign.
    log = logging.getLogger("nnunet_mmmsca")
    log.setLevel(logging.INFO)
    log.handlers = [logging.StreamHandler()]
    log.propagate = False
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # Scratch folders get removed.
    try:
        arguments.run(arguments)
    except (MMSCAError, OSError, MemoryError) as error:
        print(f"mmsca: error: {'Out of memory.' if isinstance(error, MemoryError) else error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        resumes = arguments.run in (commands.study, commands.pretrain, commands.adapt, commands.predict)
        print("mmsca: interrupted. The same command continues." if resumes else "mmsca: interrupted.", file=sys.stderr)
        return 130
    finally:
        signal.signal(signal.SIGTERM, previous)
    return 0
