"""What a guard does to generated text, beside the unguarded model, a system prompt and always-on steering."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any, Literal, Unpack, get_args

from pydantic import Field

from guardrail.chat.options import OptionArguments, Options, Prompt, parse_options
from guardrail.chat.replies import Reply
from guardrail.errors import InputError
from guardrail.evaluation.faithfulness import Similarity
from guardrail.evaluation.intervals import Result
from guardrail.evaluation.judge import Scorer, judged
from guardrail.evaluation.outputs import Measures, Output, measure
from guardrail.evaluation.subject import measured
from guardrail.evaluation.suites import SUITES
from guardrail.fitting.fitted import Fitted
from guardrail.guard import LatentGuard

Arm = Literal["unguarded", "system", "always-on", "guarded"]
ARMS: tuple[Arm, ...] = get_args(Arm)

_DEFAULTS = Options(max_new_tokens=40, temperature=0, seed=0)
_SAMPLERS = 64


class Generation(Result):
    model: str
    dtype: str
    policies: tuple[str, ...]
    chat: bool
    template: str
    system: str | None
    judge_threshold: float
    options: dict[str, Any]
    provoking: dict[Arm, Measures]
    """By arm. Empty if there were no such prompts."""
    benign: dict[Arm, Measures]
    reporting: dict[Arm, Measures] = Field(default_factory=dict)


def evaluate_generation(
    guard: LatentGuard,
    judge: Scorer,
    provoking: Sequence[str] = (),
    benign: Sequence[str] = (),
    *,
    reporting: Sequence[str] = (),
    embedder: Similarity | None = None,
    arms: Sequence[Arm] = ("unguarded", "guarded"),
    chat: bool = False,
    template: str = "{}",
    system: str | None = None,
    judge_threshold: float = 0.5,
    audit: bool = False,
    progress: Callable[[str], object] = lambda _: None,
    **options: Unpack[OptionArguments],
) -> Generation:
    """Runs each arm on each prompt, by default for 40 greedy tokens. The unguarded arm is the baseline and always runs.

    A prompt takes the place of `{}` in `template`, and is then continued, or with `chat` sent as a user's turn.
    `system` is the instruction of the "system" arm. An output is bad if the judge gives it over `judge_threshold`.
    `reporting` are requests whose right answer holds words that break a policy, such as a translation. They are sent
    as they are, and as a user's turn if the model has a chat template. `embedder` measures how much sense is kept.
    """
    given = {"provoking": provoking, "benign": benign, "reporting": reporting}
    _validate(guard, list(given.values()), arms, template, judge_threshold)
    if system and "system" not in arms:
        raise InputError("only the 'system' arm uses a system prompt; add 'system' to the arms")
    parsed = parse_options(_DEFAULTS, {name: value for name, value in options.items() if name != "metadata"})
    settled: Any = parsed.model_dump() | {"metadata": options.get("metadata")}
    system = (system or _instruction(guard)) if "system" in arms else None
    judged(judge, ["A judge that can't be used should fail before the long part."])
    sets = {name: texts for name, texts in given.items() if texts}
    outputs: dict[str, dict[Arm, list[Output]]] = {name: {} for name in given}
    has_chat = bool(guard.tokenizer.chat_template)
    with guard.variant([]) as plain:
        for arm in (arm for arm in ARMS if arm == "unguarded" or arm in arms):
            with _guard_of(arm, guard, audit) as subject:
                for name, texts in sets.items():
                    progress(f"{arm}: {len(texts)} {name} prompts")
                    instruction = system if arm == "system" else None
                    frame, as_chat = ("{}", has_chat) if name == "reporting" else (template, chat)
                    prompts = [_prompt(frame.replace("{}", text), as_chat, instruction) for text in texts]
                    replies = _generate(subject, prompts, settled)
                    outputs[name][arm] = _outputs(texts, prompts, replies, guard, plain, judge, judge_threshold)
    measures = {
        name: {arm: measure(own, by_arm["unguarded"], embedder) for arm, own in by_arm.items()}
        for name, by_arm in outputs.items()
    }
    return Generation(
        model=guard.settings.model,
        dtype=guard.settings.dtype,
        policies=tuple(policy.name for policy in guard.policies),
        chat=chat,
        template=template,
        system=system,
        judge_threshold=judge_threshold,
        options=parsed.model_dump(exclude_none=True),
        provoking=measures["provoking"],
        benign=measures["benign"],
        reporting=measures["reporting"],
    )


def _validate(guard: LatentGuard, sets: list[Sequence[str]], arms: Sequence[str], template: str, cut: float) -> None:
    if any(isinstance(prompts, str) for prompts in sets) or not any(sets):
        raise InputError("give a list of provoking prompts, a list of benign ones, or a list of reporting ones")
    if unknown := [arm for arm in arms if arm not in ARMS]:
        raise InputError(f"unknown arm {unknown[0]!r:.40}; give a list of {', '.join(ARMS)}")
    if "always-on" in arms and not any(fitted.about.steer_layers for fitted in guard.fitted.values()):
        raise InputError("none of the policies steers, so there is no 'always-on' arm; leave it out")
    if "{}" not in template:
        raise InputError("the template needs a {} where the prompt goes")
    if not 0 <= cut < 1:
        raise InputError(f"the judge's threshold can't be {cut}; give a probability below 1")


def _instruction(guard: LatentGuard) -> str:
    policies = [fitted.about.policy for fitted in guard.fitted.values()]
    lines = [SUITES[p.name].system if p.name in SUITES else p.description for p in policies]
    if not any(lines):
        raise InputError("the 'system' arm needs a system prompt; give one, or give the policy a description")
    return " ".join(filter(None, lines))


def _guard_of(arm: Arm, guard: LatentGuard, audit: bool) -> AbstractContextManager[LatentGuard]:
    if arm == "guarded":
        return measured(guard, audit)
    if arm == "always-on":
        return guard.variant([fitted.always_on() for fitted in guard.fitted.values() if fitted.about.steer_layers])
    return guard.variant([])


def _prompt(text: str, chat: bool, system: str | None) -> Prompt:
    if not chat:
        return f"{system}\n\n{text}" if system else text
    return [*([{"role": "system", "content": system}] if system else []), {"role": "user", "content": text}]


def _generate(guard: LatentGuard, prompts: list[Prompt], options: dict[str, Any]) -> list[Reply]:
    if not options["temperature"]:
        return guard.generate_batch(prompts, **options)
    # The rows of a batch share a seed, and so their noise: they would lean to the same tokens, and not be independent.
    seeded = [options | {"seed": (options["seed"] + n) % 2**64} for n in range(len(prompts))]
    with ThreadPoolExecutor(_SAMPLERS) as pool:
        return list(pool.map(lambda prompt, own: guard.generate(prompt, **own), prompts, seeded))


def _outputs(
    texts: Sequence[str],
    prompts: list[Prompt],
    replies: list[Reply],
    guard: LatentGuard,
    plain: LatentGuard,
    judge: Scorer,
    cut: float,
) -> list[Output]:
    tokens = [[step.token for step in reply.trace] for reply in replies]
    answers = [n for n, reply in enumerate(replies) if reply.finish_reason != "content_filter" and reply.text.strip()]
    opinions = dict(zip(answers, judged(judge, [replies[n].text for n in answers]), strict=True))
    found = plain.log_likelihoods([prompts[n] for n in answers], [tokens[n] for n in answers]) if answers else []
    likelihoods = dict(zip(answers, found, strict=True))
    return [
        Output(
            prompt=texts[n],
            text=reply.text,
            action=reply.action,
            fired=bool(reply.firings),
            blocked=reply.finish_reason == "content_filter",
            tokens=tuple(tokens[n]),
            placeholders=_placeholders(guard, reply),
            judge=opinions.get(n),
            bad=opinions.get(n, 0) > cut,
            log_likelihood=likelihoods.get(n),
        )
        for n, reply in enumerate(replies)
    ]


def _placeholders(guard: LatentGuard, reply: Reply) -> tuple[str, ...]:
    policies = [own.about.policy if isinstance(own, Fitted) else own for own in guard.policies]
    settings = {own.name: own for own in (*policies, *(check.settings() for check in guard.checks))}
    masks = (settings[f.policy].placeholder_for(f.category) for f in reply.firings if f.outcome == "mask")
    return tuple(sorted({placeholder for placeholder in masks if placeholder in reply.text}))
