"""Scenario: what sync handlers, large payloads and a large context cost."""

import time

from lib.benchmark import handlers, load
from lib.benchmark.results import Result, Samples, figures_of, ratio_of, samples_for
from lib.benchmark.settings import Settings
from lib.benchmark.support import resource_usage
from lib.benchmark.support.deployment import deploy
from lib.benchmark.workload import STEPS
from perdure import AsyncClient, Client

_MIB = 2**20
_PAYLOAD_BYTES = (100_000, _MIB)
_CONTEXT_BYTES = (100 * 2**10, _MIB)
_WIDTH = 2_000

# A context's size is that of its JSON. The largest context is exactly at the limit, so the text must leave room for
# the JSON around it.
_CONTEXT_FRAMING = len('{"text": ""}')
_WARM_UP_WIDTH = 10
_TIMEOUT_SECONDS = 600

_NO_CONTEXT = "no context"


def run(settings: Settings) -> Result:
    payloads = _named("payloads", settings, _PAYLOAD_BYTES)
    contexts = _named("context", settings, _CONTEXT_BYTES)
    width = settings.size(_WIDTH, least=10)

    rounds = []
    for _ in settings.rounds("handlers"):
        samples = _load(settings, "async", load.PIPELINE)
        samples |= _load(settings, "sync", load.running(load.chain(handlers.count_on_a_thread)))

        for subject, size in payloads.items():
            samples |= _load(settings, subject, _carrying(size))
            samples[subject, "mib_per_second"] = samples[subject, "steps_per_second"] * size / _MIB

        for subject, size in ({_NO_CONTEXT: 0} | contexts).items():
            samples |= _wide_run(settings, subject, width, size)
        rounds.append(samples)

    return Result(
        f"the pipeline of the steps scenario with other handlers, and a run of {width:,} stages that read its context",
        figures=figures_of(rounds),
        ratios=[
            *(ratio_of(rounds, metric, "sync", "async") for metric in ("steps_per_second", "latency_ms")),
            *(ratio_of(rounds, "seconds", subject, _NO_CONTEXT) for subject in contexts),
        ],
        notes=[
            "A payload is a stage's output, which the next stage or the client reads. It is counted once.",
            *resource_usage.notes(settings),
        ],
    )


def _named(what: str, settings: Settings, full_sizes: tuple[int, ...]) -> dict[str, int]:
    sizes = [settings.size(full, least=full // 1000) for full in full_sizes]
    return {f"{what} of {size:,} bytes": size for size in sizes}


def _load(settings: Settings, subject: str, run_once: load.RunOnce) -> Samples:
    with deploy(settings) as deployment:
        speed = load.drive(deployment.server.address, run_once, settings.seconds)
        return samples_for(
            subject,
            steps_per_second=speed.steps_per_second,
            latency_ms=speed.latency_ms,
            server_peak_mib=resource_usage.peak_mib(deployment.server),
        )


def _carrying(size: int) -> load.RunOnce:
    get_text = load.running(load.chain(handlers.count_in_text, size))

    async def run_once(client: AsyncClient) -> int:
        if (text := await get_text(client)) != handlers.counted_text(STEPS, size):
            raise RuntimeError(f"a payload of {size} bytes came back as {text!r:.200}")
        return STEPS

    return run_once


def _wide_run(settings: Settings, subject: str, width: int, context_bytes: int) -> Samples:
    text = handlers.counted_text(0, context_bytes - _CONTEXT_FRAMING) if context_bytes else ""

    with deploy(settings) as deployment, Client(deployment.server.address) as client:
        _timed_run(client, _WARM_UP_WIDTH, "")
        seconds = _timed_run(client, width, text)
        return samples_for(
            subject, seconds=seconds, server_peak_mib=resource_usage.peak_mib(deployment.server)
        )


def _timed_run(client: Client, width: int, text: str) -> float:
    pipeline = load.wide(handlers.context_length, [None] * width, {"text": text} if text else None)

    start = time.perf_counter()
    total = client.start(pipeline).result(_TIMEOUT_SECONDS)
    elapsed = time.perf_counter() - start

    if total != width * len(text):
        raise RuntimeError(f"{width} stages read {total!r} characters in all, not {len(text)} each")
    return elapsed
