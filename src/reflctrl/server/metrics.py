"""What `/metrics` shows."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from .worker import Worker

_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 500, 1000)


class Metrics:
    def __init__(self, worker: Worker) -> None:
        self.registry = own = CollectorRegistry()
        ProcessCollector(registry=own)
        self.requests = Counter(
            "reflctrl_requests", "Requests to generate, by outcome.", ["status"], registry=own
        )
        self._tokens = Counter(
            "reflctrl_tokens", "Tokens of requests that have ended.", ["kind"], registry=own
        )
        self.first_token, self.duration = (
            Histogram(f"reflctrl_{name}_seconds", text, buckets=_SECONDS, registry=own)
            for name, text in (
                ("first_token", "From queueing to the first token."),
                ("request", "From queueing to the last token."),
            )
        )
        running = Gauge("reflctrl_running", "Responses in the batch.", registry=own)
        queued = Gauge("reflctrl_queue_depth", "Responses that wait for a place.", registry=own)
        running.set_function(lambda: worker.running)
        queued.set_function(lambda: worker.queued)
        self.count_tokens(0, 0, 0)

    def count_tokens(self, prompt: int, thinking: int, generated: int) -> None:
        counts = {"prompt": prompt, "thinking": thinking, "answer": generated - thinking}
        for kind, count in counts.items():
            self._tokens.labels(kind).inc(count)
