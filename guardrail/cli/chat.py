"""`latentguard chat`: a conversation with the guarded model."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING

from typer import Exit

from guardrail.chat.options import OptionArguments
from guardrail.chat.replies import Reply
from guardrail.cli.display import show_stream
from guardrail.cli.flags import GenerationFlags, GuardFlags, Json, System, with_flags
from guardrail.cli.generate import opening
from guardrail.cli.terminal import MISTAKE, complain, note, say_json
from guardrail.errors import InputError

if TYPE_CHECKING:
    from guardrail.guard import LatentGuard


@with_flags
def chat(flags: GuardFlags, generation: GenerationFlags, system: System = None, as_json: Json = False) -> None:
    """Talk to the guarded model. Ctrl-C stops a reply, /clear forgets the history, Ctrl-D leaves."""
    options = generation.options()
    policies = flags.policies()
    model, tokenizer = flags.load()
    if not tokenizer.chat_template:
        raise InputError(f"'{flags.model}' has no chat template; use its chat version, or `latentguard generate`")
    history: list[dict[str, str]] = []
    failed = False
    with flags.guard(model, tokenizer, policies) as guard:
        for line in _typed() if sys.stdin.isatty() else _piped():
            if line == "/clear":
                history.clear()
                note("The history is cleared.")
                continue
            turn = {"role": "user", "content": line}
            try:
                reply = _answer(guard, [*opening(system), *history, turn], options, as_json)
            except KeyboardInterrupt:
                note("Stopped. That turn is not kept.")
            except InputError as error:
                complain(f"{error}; type /clear to forget the history" if history else str(error))
                failed = True
            else:
                if reply.action != "block":
                    history += [turn, {"role": "assistant", "content": reply.text}]
    if failed and not sys.stdin.isatty():
        raise Exit(MISTAKE)


def _answer(guard: "LatentGuard", messages: list[dict[str, str]], options: OptionArguments, as_json: bool) -> Reply:
    if not as_json:
        return show_stream(guard.stream(messages, **options))
    reply = guard.generate(messages, **options)
    say_json(reply)
    return reply


def _typed() -> Iterator[str]:
    note("Ctrl-C stops a reply, /clear forgets the history, Ctrl-D leaves.")
    on_screen = sys.stdout.isatty()
    if on_screen:
        with suppress(ImportError):  # Windows has none
            import_module("readline")
    while True:
        try:
            # `input` writes its prompt to stdout, which may be a file of replies.
            print("" if on_screen else "> ", end="", file=sys.stderr, flush=True)
            line = input("> " if on_screen else "").strip()
        except KeyboardInterrupt:
            note("")
        except UnicodeDecodeError:
            complain(f"that line is not {sys.stdin.encoding} text")
        except EOFError:
            note("")
            return
        else:
            if line:
                yield line


def _piped() -> Iterator[str]:
    for number, data in enumerate(sys.stdin.buffer, 1):
        try:
            line = data.decode("utf-8-sig").strip()
        except UnicodeDecodeError:
            raise InputError(f"line {number} of stdin is not UTF-8 text; convert it to UTF-8") from None
        if line:
            yield line
