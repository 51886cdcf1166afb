"""`/metrics` and `/readyz`."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import Executor
from typing import Literal, get_args

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from pydantic import BaseModel

from loopstop_api.problems import problems
from loopstop_api.push import Push
from loopstop_detection.findings import Action
from loopstop_detection.orders import Effect
from loopstop_processor import audit
from loopstop_processor.order_book import OrderBook
from loopstop_processor.pipeline import Pipeline
from loopstop_processor.policy_book import PolicyBook
from loopstop_processor.store.writer import Writer


class Readiness(BaseModel):
    store: Literal["ok", "failing"]
    # In a cluster.
    queue: Literal["ok", "failing"] | None = None


class _Figures(Collector):
    def __init__(
        self, orders: OrderBook, pipeline: Pipeline, push: Push, writer: Writer, policies: PolicyBook
    ) -> None:
        self._orders, self._pipeline, self._push, self._writer = orders, pipeline, push, writer
        self._policies = policies

    def collect(self) -> Iterator[Metric]:
        counts = self._pipeline.counts()
        yield CounterMetricFamily("loopstop_spans", "Spans received, copies included.", counts["spans"])
        exports = CounterMetricFamily("loopstop_exports", "Exports answered.", labels=["outcome"])
        for outcome in ("stored", "invalid", "unavailable"):
            exports.add_metric([outcome], counts[outcome])
        yield exports
        findings = CounterMetricFamily("loopstop_findings", "Findings, each once.", labels=["action"])
        for action in Action:
            findings.add_metric([action], counts[action])
        yield findings
        recalls = CounterMetricFamily("loopstop_recalls", "Sessions sought in the store.", labels=["outcome"])
        for outcome in ("rebuilt", "not_found", "given_up"):
            recalls.add_metric([outcome], counts[outcome])
        yield recalls
        yield CounterMetricFamily(
            "loopstop_crowded_out", "Sessions that left to make room.", counts["crowded_out"]
        )
        standing = [order.effect for order in self._orders.standing()]
        orders = GaugeMetricFamily("loopstop_standing_orders", "Orders that stand.", labels=["effect"])
        for effect in get_args(Effect):
            orders.add_metric([effect], standing.count(effect))
        yield orders
        for name, meaning, value in (
            ("connected_agents", "Processes that hold the push stream.", self._push.subscribers),
            ("live_sessions", "Sessions that are being judged.", counts["live_sessions"]),
            ("unanswered_bytes", "Exports that are accepted and not yet stored.", counts["unanswered_bytes"]),
            (
                "unsaved_orders",
                "Orders and releases that wait for room on the disk.",
                self._orders.log.backlog,
            ),
            (
                "store_failing",
                "1 if the last write to ClickHouse failed or has stalled.",
                int(self._writer.failing),
            ),
            (
                "policy_file_refused",
                "1 while the policy's file is refused.",
                int(bool(self._policies.refused)),
            ),
            *self._pipeline.gauges(),
        ):
            yield GaugeMetricFamily(f"loopstop_{name}", meaning, value)


def routes(
    orders: OrderBook, pipeline: Pipeline, push: Push, writer: Writer, policies: PolicyBook, threads: Executor
) -> APIRouter:
    router, registry = APIRouter(tags=["monitoring"]), CollectorRegistry()
    registry.register(_Figures(orders, pipeline, push, writer, policies))
    ProcessCollector(registry=registry)

    @router.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        """For Prometheus."""
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    @router.get(
        "/readyz", responses=problems({503: "The orders cannot be read."}), response_model_exclude_none=True
    )
    async def ready() -> Readiness:
        """503 if orders cannot be read. Never for the store, without which the kill switch still works."""
        await asyncio.get_running_loop().run_in_executor(threads, audit.read, orders.file, 1)
        return Readiness.model_validate(
            {part: "ok" if works else "failing" for part, works in pipeline.health().items()}
        )

    return router
