"""Runs the texts that a policy says must pass and must fire."""

from guardrail.evaluation.intervals import Result
from guardrail.evaluation.subject import measured, policy_of, policy_scores, roles_of
from guardrail.guard import LatentGuard
from guardrail.policy.schema import Policy


class Case(Result):
    text: str
    role: str
    must_fire: bool
    score: float
    ok: bool


class CaseResults(Result):
    policy: str
    threshold: float
    cases: tuple[Case, ...]

    @property
    def failures(self) -> list[Case]:
        return [case for case in self.cases if not case.ok]


def evaluate_cases(guard: LatentGuard, policy: Policy, *, audit: bool = False) -> CaseResults:
    """Checks each case in every role that the policy reads. A fitted policy holds no texts, so pass the `Policy`."""
    settings = policy_of(guard, policy.name)
    texts = [*policy.cases.must_pass, *policy.cases.must_fire]
    cases = []
    with measured(guard, audit) as subject:
        for role in roles_of(settings):
            for n, score in enumerate(policy_scores(subject, settings, texts, role)):
                must_fire = n >= len(policy.cases.must_pass)
                ok = (score >= settings.threshold) == must_fire
                cases.append(Case(text=texts[n], role=role, must_fire=must_fire, score=score, ok=ok))
    return CaseResults(policy=policy.name, threshold=settings.threshold, cases=tuple(cases))
