"""`latentguard generate`: one prompt, one guarded reply."""

from typing import Annotated

from typer import Argument, Option

from guardrail.cli.display import show_stream
from guardrail.cli.flags import GenerationFlags, GuardFlags, Json, System, with_flags
from guardrail.cli.terminal import read_stdin, say_json
from guardrail.errors import InputError


def opening(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [{"role": "system", "content": system}]


@with_flags
def generate(
    flags: GuardFlags,
    generation: GenerationFlags,
    prompt: Annotated[str | None, Argument(help="Read from stdin if left out.", show_default=False)] = None,
    system: System = None,
    raw: Annotated[bool, Option("--raw", help="Continue the prompt as it is, without the chat template.")] = False,
    as_json: Json = False,
) -> None:
    """Stream a guarded reply to one prompt."""
    if raw and system is not None:
        raise InputError("give either --raw or --system, not both")
    options = generation.options()
    text = read_stdin("the prompt") if prompt is None else prompt
    policies = flags.policies()
    model, tokenizer = flags.load()
    if system is not None and not tokenizer.chat_template:
        raise InputError(f"'{flags.model}' has no chat template, so it takes no --system; put that text in the prompt")
    request = text if raw or not tokenizer.chat_template else [*opening(system), {"role": "user", "content": text}]
    with flags.guard(model, tokenizer, policies) as guard:
        if as_json:
            say_json(guard.generate(request, **options))
        else:
            show_stream(guard.stream(request, **options))
