"""A gateway's Prometheus metrics. They are counted from records, so tokens pay nothing for them."""

import collections
import time
from collections.abc import Iterator, Mapping, Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from spellproof.validator.gateway.dispatch import Dispatcher
from spellproof.validator.gateway.fleet import Fleet
from spellproof.validator.gateway.offering import Offering
from spellproof.validator.store.records import Record, Usage, Work


class Metrics(Collector):
    def __init__(
        self, fleet: Fleet, dispatcher: Dispatcher, offerings: Mapping[str, Offering]
    ) -> None:
        self.registry = CollectorRegistry()
        self._fleet = fleet
        self._offerings = offerings
        self._replies = self._counter("replies", "Replies, by how they ended", "ending")
        self._tokens = self._counter("billed_tokens", "Tokens that callers were billed", "kind")
        self._misses = self._counter("soft_misses", "Soft misses", "reason")
        self.store_failing = self._gauge("store_failing", "1 while the store cannot be written")
        self._gauge("queued_jobs", "Jobs waiting for a slot").set_function(
            lambda: dispatcher.waiting
        )
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def count(self, records: Sequence[Record]) -> None:
        totals: collections.Counter[tuple[Counter, str, str]] = collections.Counter()
        for each in records:
            if isinstance(each, Usage):
                totals[self._replies, each.release, each.ending] += 1
                totals[self._tokens, each.release, "prompt"] += each.prompt_tokens
                totals[self._tokens, each.release, "completion"] += each.completion_tokens
            elif isinstance(each, Work) and each.miss:
                totals[self._misses, each.release, each.miss.reason] += 1
        for (counter, *labels), total in totals.items():
            counter.labels(*labels).inc(total)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        backlog = _family("audit_backlog", "Transcripts waiting for audit")
        void = _family("audits_void", "1 while some audit is void and awaits a retry")
        for release, offering in self._offerings.items():
            backlog.add_metric([release], offering.backlog.jobs)
            void.add_metric([release], offering.backlog.void_note is not None)
        slots = _family("miner_slots", "Slots granted to this gateway", "miner", "standing")
        streams = _family("miner_streams", "Open streams", "miner")
        speed = _family("miner_speed", "Tokens per second and stream", "miner")
        evidence = _family("miner_evidence", "From 0 (none) to 1 (a strike)", "miner")
        for link in {link.entry.address: link for link in self._fleet.links}.values():
            labels = [link.release, link.entry.name]
            slots.add_metric([*labels, link.standing.status(time.time())], link.grant.slots)
            streams.add_metric(labels, len(link.streams))
            speed.add_metric(labels, link.speed.value or 0)
            evidence.add_metric(labels, link.standing.suspicion.progress)
        yield from (backlog, void, slots, streams, speed, evidence)

    def _counter(self, name: str, meaning: str, label: str) -> Counter:
        return Counter(f"spellproof_{name}", meaning, ["release", label], registry=self.registry)

    def _gauge(self, name: str, meaning: str) -> Gauge:
        return Gauge(f"spellproof_{name}", meaning, registry=self.registry)


def _family(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"spellproof_{name}", meaning, labels=["release", *labels])
