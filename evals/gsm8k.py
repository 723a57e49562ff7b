"""Runs lm-eval's gsm8k on a model with and without blockfp8, and fails on a significant loss."""

import sys
from dataclasses import asdict
from pathlib import Path

from blockfp8.cli.progress import stages
from blockfp8.measure.compare import Comparison as ModelComparison
from blockfp8.measure.compare.divergence import Divergence
from blockfp8.measure.compare.errors import CompareError
from blockfp8.text.prompts import Prompt
from evals import command
from evals.answers import FILTERS, collect
from evals.scores import Comparison, compare
from evals.server import QUANTIZED, ServerError

# In nats. Block FP8 moves the most fragile model measured, SmolLM2-135M, by half of this.
DRIFT_LIMIT = 0.3


def main() -> int:
    parser = command.parser(__doc__)
    parser.add_argument("--limit", type=command.positive, help="ask only the first questions")
    parser.add_argument("--data", type=Path, help="a folder with train.jsonl and test.jsonl")
    parser.add_argument("--baseline", help="for a converted model, the one it was made from")
    parser.add_argument("--chat", action="store_true", help="use the model's chat template")
    options, engine_args = parser.parse_known_args()
    for split in ("train", "test") if options.data else ():
        if not (options.data / f"{split}.jsonl").is_file():
            parser.error(f"{options.data} has no {split}.jsonl")

    sides = {}
    for name, model, flag in [
        ("blockfp8", options.model, QUANTIZED),
        ("baseline", options.baseline or options.model, ()),
    ]:
        print(f"Serving {model}: {name}", file=sys.stderr)
        arguments = [*engine_args, *flag]
        sides[name] = collect(model, arguments, options.data, options.limit, options.chat)
    baseline, ours = sides["baseline"], sides["blockfp8"]
    assert baseline["prompts"] == ours["prompts"], "the two sides were asked different questions"
    scores = {name: compare(baseline["correct"][name], ours["correct"][name]) for name in FILTERS}
    # This sees faults that are too small to cost an answer.
    prompts = [Prompt(text, f"question {n}") for n, text in enumerate(ours["texts"], 1)]
    with stages() as progress:
        models = ModelComparison(options.model, options.baseline, engine_args, progress)
        drift = models.run_ours(models.run_baseline(prompts))

    _print_report(len(ours["answers"]), scores, drift)
    command.record(
        *("gsm8k", options.model, options.output, ["lm-eval"]),
        method="lm-eval's gsm8k, greedy; the first 5 training questions are every prompt's shots",
        questions=len(ours["answers"]),
        scores={name: asdict(comparison) for name, comparison in scores.items()},
        drift={name: getattr(each, "value", each) for name, each in vars(drift).items()},
        time={"baseline": baseline["time"], "blockfp8": ours["time"]},
        answers={"baseline": baseline["answers"], "blockfp8": ours["answers"]},
    )
    return verdict(scores[FILTERS[0]], drift.mean_logprob_drift.value)


def verdict(strict: Comparison, drift: float) -> int:
    """Flexible match is left out: it moves by points between kernels that are equally right."""
    if not strict.baseline.accuracy:
        print("FAILED: the baseline got none right, so no loss could show. It may need --chat.")
        return 1
    if strict.is_significant_loss:
        print(f"FAILED: blockfp8 loses significantly on strict match (p = {strict.p_value:.2g}).")
    if drift > DRIFT_LIMIT:
        print(f"FAILED: log-probabilities drift by more than {DRIFT_LIMIT} nats.")
    return int(strict.is_significant_loss or drift > DRIFT_LIMIT)


def _print_report(questions: int, scores: dict[str, Comparison], drift: Divergence) -> None:
    rows: list[list[object]] = [
        [f"{questions} questions", "baseline", "blockfp8", "won", "lost", "p"]
    ]
    for name, each in scores.items():
        pair = [
            f"{s.accuracy:.4f} ± {s.standard_error:.4f}" for s in (each.baseline, each.blockfp8)
        ]
        rows.append([name, *pair, each.won, each.lost, f"{each.p_value:.2g}"])
    command.print_table(rows)
    perplexities = drift.baseline_perplexity, drift.perplexity
    command.print_table(
        [
            [f"{drift.tokens} tokens", "baseline", "blockfp8"],
            ["perplexity", *(f"{each.value:.3f}" for each in perplexities)],
            ["mean KL divergence", "", f"{drift.mean_kl.value:.4f}"],
            ["mean log-probability drift", "", f"{drift.mean_logprob_drift.value:.4f}"],
            ["top-1 agreement", "", f"{drift.top1_agreement.value:.4f}"],
        ]
    )
    print("\nEvery prompt has the same five shots, so the prefix cache does most of the prefill.")


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (ServerError, CompareError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit("Interrupted. The same command goes on from here.")
