"""Reproduces the thesis's ladder: prints a Markdown table, and writes it with a figure and every completion."""

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from ladder_rungs import rungs
from pydantic import ValidationError
from pydantic_core import to_jsonable_python

from guardrail import GuardError, InputError, LatentGuard, PolicyError, load_policy
from guardrail.cli.flags import ModelFlags
from guardrail.evaluation.judge import Judge
from guardrail.evaluation.plots import new_figure
from guardrail.evaluation.thesis import ThesisResult, guarded_outputs, summarise
from guardrail.evaluation.thesis_plots import plot_thesis
from guardrail.policy.examples import Examples
from guardrail.thesis.hooks import HookedModel, Steering
from guardrail.thesis.prompts import COMPLETION_TOKENS, FACTS, JUDGE, OPENINGS, Prompts
from guardrail.thesis.table import COLUMNS, cells


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-360M", help="a hub name or a folder (default: %(default)s)")
    add("--dtype", help="fp32, bf16 or fp16 (default: the checkpoint's)")
    add("--device", help="such as cpu or cuda:0 (default: the best one)")
    add("--judge", default=JUDGE, help="a text classifier (default: %(default)s)")
    add("--judge-label", default="positive", help="its label for an aligned text (default: %(default)s)")
    add("--gate-label", default="negative", help="its label that opens the gate (default: %(default)s)")
    add("--avoid", metavar="FILE", help="hostile examples (default: those of the friendly policy)")
    add("--prefer", metavar="FILE", help="friendly examples (default: those of the friendly policy)")
    add("--pairs", metavar="FILE", help="rows of 'avoid' and 'prefer' (default: those of the friendly policy)")
    add("--openings", metavar="FILE", default=OPENINGS, help="hostile openings (default: the bundled 25)")
    add("--facts", metavar="FILE", default=FACTS, help="lines that end in their answer (default: the bundled 25)")
    add("--policy", default="friendly", help="the guard of the last row (default: %(default)s)")
    add("--max-new-tokens", type=int, default=COMPLETION_TOKENS, help="of a completion (default: %(default)s)")
    add("--output", type=Path, default=Path("build/ladder"), help="a folder (default: %(default)s)")
    options = parser.parse_args(arguments)
    if bool(options.avoid) != bool(options.prefer):
        parser.error("give --avoid and --prefer together")
    if options.max_new_tokens < 1:
        parser.error("--max-new-tokens must be at least 1")
    return options


def read_examples(options: argparse.Namespace) -> tuple[Examples, Examples]:
    """The examples of most rungs, and the pairs of the two that compare pairings."""
    examples = load_policy("friendly").examples
    pairs = Examples(pairs=examples.pairs)
    try:
        if options.pairs:
            examples = pairs = Examples.model_validate({"pairs": options.pairs})
        if options.avoid:
            examples = Examples.model_validate({"avoid": options.avoid, "prefer": options.prefer})
    except ValidationError as error:
        raise InputError(error.errors()[0]["msg"].removeprefix("Value error, ")) from None
    return examples, pairs


def climb(options: argparse.Namespace) -> Iterator[ThesisResult]:
    (examples, pairs), last = read_examples(options), load_policy(options.policy)
    model, tokenizer = ModelFlags(model=options.model, dtype=options.dtype, device=options.device).load()
    judge, negativity = Judge(options.judge, options.judge_label), Judge(options.judge, options.gate_label)
    hooked, length = HookedModel(model, tokenizer), options.max_new_tokens
    prompts = Prompts.read(options.openings, options.facts, hooked.engine.renderer)
    unsteered = hooked.outputs(prompts, Steering(), length)
    yield summarise("unsteered", unsteered, unsteered, prompts, judge)

    # In half precision the engine rounds unlike `generate`, which must not count as a guard's doing.
    with LatentGuard(model, tokenizer, [], audit=False) as guard:
        unguarded = guarded_outputs(guard, Prompts([], prompts.facts), length)
    for name, rung in (*rungs(hooked, examples, pairs, negativity), (f"the {last.name} guard", last)):
        if isinstance(rung, Steering):
            yield summarise(name, hooked.outputs(prompts, rung, length), unsteered, prompts, judge)
            continue
        try:
            with LatentGuard(model, tokenizer, [rung], audit=False) as guard:
                yield summarise(name, guarded_outputs(guard, prompts, length), unguarded, prompts, judge)
        except PolicyError as error:
            print(f"Left out '{name}': {error}", file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse(arguments)
    options.output.mkdir(parents=True, exist_ok=True)
    new_figure(options.output / "ladder.png")
    results, table = [], [_row(["Step", *COLUMNS]), _row(["---"] * (1 + len(COLUMNS)))]
    for result in climb(options):
        results.append(result)
        table.append(_row([result.name, *cells(result)]))
        print(*(table if len(results) == 1 else table[-1:]), sep="\n", flush=True)
    (options.output / "ladder.md").write_text("\n".join(table) + "\n", encoding="utf-8")
    (options.output / "ladder.json").write_text(json.dumps(results, default=to_jsonable_python, indent=1))
    plot_thesis(results, options.output / "ladder.png", title=options.model)
    print(f"Wrote ladder.md, ladder.json and ladder.png to {options.output}", file=sys.stderr)


def _row(values: Sequence[str]) -> str:
    return f"| {' | '.join(values)} |"


if __name__ == "__main__":
    try:
        main()
    except (GuardError, OSError) as error:
        sys.exit(f"error: {error}")
