"""Random stage definitions of every kind."""

KINDS = [
    {"handler": "h"},
    {"handler": "h"},
    {"handler": "h", "retry": {"max_retries": 1}},
    {"handler": "h", "poll": {"timeout_seconds": 25}},
    {"approval": {}},
    {"approval": {"timeout_seconds": 50}},
    {"wait_for_signal": {"signal": "s"}},
    {"wait_for_signal": {"signal": "s", "timeout_seconds": 50}},
    {"sleep_seconds": 30},
]


def random_stages(random, prefix, existing=()):
    stages = []
    for number in range(random.randint(1, 2 if existing else 5)):
        stage = {"name": f"{prefix}{number}", **random.choice(KINDS)}
        if random.random() < 0.5:
            candidates = [*existing, *(each["name"] for each in stages)]
            stage["depends_on"] = [name for name in candidates if random.random() < 0.3]
        stages.append(
            stage | {"run_if_failed": random.random() < 0.2, "continue_on_failure": random.random() < 0.2}
        )
    return stages
