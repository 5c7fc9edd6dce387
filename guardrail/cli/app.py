"""The commands under one name, and what each kind of failure looks like."""

import atexit
import gc
import io
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from guardrail.cli import audit, chat, check, demo, eval, fit, generate, policy, serve
from guardrail.cli.terminal import MISTAKE, complain, note, say
from guardrail.errors import GuardError

# What a shell reports for SIGINT and SIGPIPE. Typer's own 1 for a broken pipe would read as "flagged".
_INTERRUPTED = 130
_BROKEN_PIPE = 141


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except GuardError as error:
        complain(str(error))
        raise typer.Exit(MISTAKE) from None
    except KeyboardInterrupt:
        note("Interrupted.")
        raise typer.Exit(_INTERRUPTED) from None
    except BrokenPipeError:
        _drop_output()
        raise typer.Exit(_BROKEN_PIPE) from None
    except OSError as error:
        _drop_output()
        complain(f"{error.filename}: {error.strerror}" if error.filename else error.strerror or str(error))
        raise typer.Exit(MISTAKE) from None


def _drop_output() -> None:
    # Python flushes stdout on its way out, which would fail a second time.
    with suppress(OSError), Path(os.devnull).open("wb") as nowhere:
        try:
            sys.stdout.flush()
        except OSError:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        with _explained():
            return super().invoke(ctx)


# Typer's own tracebacks can show local variables, and so text that the guard has withheld.
app = typer.Typer(cls=_Commands, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(demo.demo)
app.command()(generate.generate)
app.command()(chat.chat)
app.command()(check.check)
app.command()(fit.fit)
app.command()(serve.serve)
app.add_typer(policy.app, name="policy")
app.add_typer(eval.app, name="eval")
app.add_typer(audit.app, name="audit")


def _show_version(wanted: bool) -> None:
    if wanted:
        say(f"latentguard {version('latentguard')}")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Guardrails that read a language model's hidden states. Start with `latentguard demo`."""


def main() -> None:
    # A model may write characters that the terminal's encoding lacks.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    for noisy in ("torchao", "torch.utils._pytree"):  # transformers imports torchao wherever it is installed
        logging.getLogger(noisy).disabled = True
    # Importing torch and transformers makes a million objects, which the collector would walk again and again.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    app(prog_name="latentguard")
