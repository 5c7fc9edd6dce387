"""Makes a guard's own model write a given text, so that the real engine and its rewinds run on known words."""

from guardrail.engines.local.sampling import Sampler

FILLER = " the"


def dictate(monkeypatch, guard, prompt, text, before=""):
    """The model answers `prompt` with `text`, from where `before` ends. Where a rewind bans a token, it says FILLER."""
    renderer, end = guard._engine.renderer, min(guard._engine.end_tokens)
    script = renderer.continuation(text[len(before) :])
    start = len(renderer.text(prompt) if isinstance(prompt, str) else renderer.chat(prompt))

    def pick(_, __, tokens, bias):
        written = list(tokens[start:])
        if written != script[: len(written)] or len(written) >= len(script):
            return end
        return renderer.continuation(FILLER)[0] if bias.get(script[len(written)], 0) < 0 else script[len(written)]

    monkeypatch.setattr(Sampler, "pick", pick)
