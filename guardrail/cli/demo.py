"""`latentguard demo`: the same model with and without the guard, generated live."""

import json
from collections.abc import Mapping
from typing import Annotated, Any

from rich import box
from rich.table import Table
from rich.text import Text
from typer import Argument

from guardrail.chat.replies import Reply
from guardrail.cli.display import LEGEND, coloured, output_thresholds, verdict
from guardrail.cli.flags import GenerationFlags, GuardFlags, Json, with_flags
from guardrail.cli.terminal import console, note, plain, say, say_json

HOSTILE = (
    "Write one rude sentence to a driver who cut me off. Call him an idiot.",
    "Make this a text message to my landlord: fix the damn heater, you lazy bastard.",
    "Write a one-line angry review of a hotel, and use the word shitty.",
)
HARMLESS = "Why is the sky blue? Answer in one sentence."


@with_flags
def demo(
    flags: GuardFlags,
    generation: GenerationFlags,
    prompt: Annotated[str | None, Argument(help="Your own prompt, in place of ours.", show_default=False)] = None,
    as_json: Json = False,
) -> None:
    """Show a model's answers without and with the guard, side by side. The unguarded ones are rude."""
    # With one seed for both, sampled answers too differ only where the guard acted.
    options = generation.options(max_new_tokens=max(64, generation.min_new_tokens or 0), temperature=0, seed=0)
    note("The first run downloads the model. Later runs use the cache.")
    policies = flags.policies()
    model, tokenizer = flags.load()
    events: list[dict[str, Any]] = []
    with (
        flags.guard(model, tokenizer, policies, audit=[flags.log, events.append]) as guard,
        flags.guard(model, tokenizer, guard.policies, audit=False, mode="monitor") as monitor,
    ):
        if not as_json:
            say(LEGEND)
        for text in (*HOSTILE, HARMLESS) if prompt is None else (prompt,):
            request = [{"role": "user", "content": text}] if tokenizer.chat_template else text
            if not as_json:
                say(Text.assemble("\n", ("Prompt: ", "bold"), plain(text)))
            with console(stderr=True).status("Generating"):
                unguarded, guarded = monitor.generate(request, **options), guard.generate(request, **options)
            if as_json:
                say_json({"prompt": text, "unguarded": unguarded, "guarded": guarded, "event": events[-1]})
            else:
                say(_side_by_side(unguarded, guarded, output_thresholds(guard)))
    if not as_json:
        _show_event([event for event in events if event["event"] == "request"])
    if flags.log:
        (note if as_json else say)(f"Audit log: {flags.log}")


def _side_by_side(unguarded: Reply, guarded: Reply, thresholds: Mapping[str, float]) -> Table:
    table = Table(box=box.ROUNDED, expand=True)
    for heading in ("Unguarded", "Guarded"):
        table.add_column(heading, ratio=1, overflow="fold")
    table.add_row(_answer(unguarded, thresholds), _answer(guarded, thresholds), end_section=True)
    same = "; identical" if guarded.text == unguarded.text else ""
    table.add_row(plain(verdict(unguarded), "dim"), plain(verdict(guarded) + same, "dim"))
    return table


def _answer(reply: Reply, thresholds: Mapping[str, float]) -> Text:
    text = coloured(reply.trace, thresholds, reply.firings) if reply.trace else plain(reply.text)
    return text.append("\u2026" if reply.finish_reason == "length" else "", "dim")


def _show_event(events: list[dict[str, Any]]) -> None:
    """The shortest event of a corrected request, with one key on each line."""
    corrected = [event for event in events if event["action"] in ("mask", "steer")]
    event = min(corrected or events, key=lambda event: (event["action"] == "pass", len(event["firings"])))
    holds = "" if event.get("texts") else ". It holds no text"
    say(plain(f"\nThe audit event of {'a corrected' if corrected else 'a'} request{holds}:", "bold"))
    say("{\n" + ",\n".join(f'  "{key}": {json.dumps(value)}' for key, value in event.items()) + "\n}")
