"""Questions about one context, one after another: does reusing its pages change anything, and what does it save?"""

import secrets
import statistics
import time

from draftlane_host.model_service import lanes_for
from draftlane_proto.trees import Branch, count_rows
from draftlane_runtime.model import Model
from draftlane_target.probes.answers import Answer, changes, copy_rows, describe_changes, reading
from draftlane_target.probes.finding import Finding
from draftlane_target.probes.texts import CONTEXT, Texts
from draftlane_target.scorer import score

_REPEATS = 5


def run(model: Model, repeats: int | None) -> Finding:
    lanes = lanes_for(model)
    texts = Texts(model)
    arms = ("fresh", "shared")
    context = texts.context()
    questions = texts.questions()
    times: dict[str, list[float]] = {arm: [] for arm in arms}
    answers: dict[str, list[Answer]] = {}
    rows: dict[str, int] = {}

    def ask_all(arm: str) -> None:
        """Asks every question. Both arms start cold, so the shared one pays for the context once."""
        salt = b""
        started = time.perf_counter()
        answers[arm] = []
        rows[arm] = 0
        for question, candidates in questions:
            salt = salt if salt and arm == "shared" else secrets.token_bytes(8)
            branches = [Branch(tokens, len(tokens)) for tokens in candidates]
            with reading(model, lanes, context + question, salt, model.runner.max_rows - count_rows(branches)) as entry:
                scores, cached_tokens = score(model, lanes, entry, branches)
            answers[arm].append(Answer(copy_rows(model, [row for own in scores.logit_rows for row in own]), candidates))
            rows[arm] += entry.end - cached_tokens + count_rows(branches)
        times[arm].append((time.perf_counter() - started) * 1000)

    runs = []
    for repeat in range(repeats or _REPEATS):
        for arm in arms[:: -1 if repeat % 2 else 1]:
            ask_all(arm)
        runs.append(changes(*answers.values()))
    found = {name: max(each[name] for each in runs) for name in runs[0]}
    medians = {arm: statistics.median(times[arm]) for arm in arms}
    speedup = medians["fresh"] / medians["shared"]
    failure = describe_changes(found) if any(found.values()) else None
    sizes = {"questions": len(questions), "context_words": len(CONTEXT.split()), "context_tokens": len(context)}
    return Finding(
        failure=failure or ("no page was shared" if rows["shared"] >= rows["fresh"] else None),
        facts={"speedup": speedup, **found, **sizes, "repeats": len(runs), "median_ms": medians, "rows": rows},
        headings=("arm", "rows", "median ms"),
        rows=[(arm, str(rows[arm]), f"{medians[arm]:.0f}") for arm in arms],
        summary=[f"{len(questions)} questions over {len(context)} tokens: {speedup:.2f}x", describe_changes(found)],
    )
