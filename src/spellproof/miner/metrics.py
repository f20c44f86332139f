"""The miner's Prometheus metrics. Each miner has its own, so that a process can hold many."""

from aiohttp import web
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)

from spellproof.protocol.messages import Report

_STANDINGS = ("probation", "ready", "quarantined")


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.slots = self._gauge("slots", "Jobs that the engine can run at once.")
        self.links = self._gauge("links", "Open links to validators.")
        self.streams = self._gauge("streams", "Open streams.")
        self.draining = self._gauge("draining", "1 while the miner finishes up to stop.")
        self.refusals = self._counter("link_refusals", "Failed handshakes and bad frames.")
        self.jobs = self._counter("jobs", "Ended jobs.", "validator", "outcome")
        self.prompt_tokens = self._counter(
            "prompt_tokens", "Input tokens of ended jobs that were answered.", "validator"
        )
        self.output_tokens = self._counter("output_tokens", "Tokens of ended jobs.", "validator")
        self.first_token = Histogram(
            "spellproof_miner_first_token_seconds",
            "From a job's arrival to its first token.",
            buckets=(0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60),
            registry=self.registry,
        )
        self._standing = self._gauge("standing", "As last reported.", "validator", "standing")
        self._pay = self._gauge("pay_credits", "As last reported.", "validator", "state")

    def note_report(self, validator: str, report: Report) -> None:
        for standing in _STANDINGS:  # a peer's own words never become labels
            self._standing.labels(validator, standing).set(report.standing == standing)
        self._pay.labels(validator, "settled").set(report.settled_pay / 1e6)
        self._pay.labels(validator, "unsettled").set(report.unsettled_pay / 1e6)

    def app(self) -> web.Application:
        async def scrape(_: web.Request) -> web.Response:
            body = generate_latest(self.registry)
            return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

        app = web.Application()
        app.router.add_get("/metrics", scrape)
        return app

    def _gauge(self, name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(f"spellproof_miner_{name}", meaning, labels, registry=self.registry)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"spellproof_miner_{name}", meaning, labels, registry=self.registry)
