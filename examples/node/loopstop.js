// All that an agent needs to work with Loopstop: a span for each call, and a question before it.

import { setTimeout as sleep } from "node:timers/promises";

import { ROOT_CONTEXT, SpanStatusCode, trace } from "@opentelemetry/api";
import { OTLPTraceExporter } from "@opentelemetry/exporter-trace-otlp-http";
import { resourceFromAttributes } from "@opentelemetry/resources";
import { BatchSpanProcessor, TracerProvider } from "@opentelemetry/sdk-trace";

const ANSWER_MS = 1000;
const AWAY_MS = 5000;

const url = (process.env.LOOPSTOP_URL || "http://127.0.0.1:4318").replace(/\/+$/, "");
const headers = process.env.LOOPSTOP_TOKEN ? { Authorization: `Bearer ${process.env.LOOPSTOP_TOKEN}` } : {};
const service = process.env.OTEL_SERVICE_NAME || "node-agent";

const provider = new TracerProvider({
  resource: resourceFromAttributes({ "service.name": service, "service.instance.id": crypto.randomUUID() }),
  spanProcessors: [
    new BatchSpanProcessor({
      exporter: new OTLPTraceExporter({ url: `${url}/v1/traces`, headers, timeoutMillis: 5000 }),
      // The default of 5 s would add straight to the time that a loop runs.
      scheduledDelayMillis: 100,
    }),
  ],
});
const tracer = provider.getTracer("loopstop-node-example");

// Loopstop orders calls by their ends. The SDK's own times are off by up to a millisecond, which can swap two.
const now = () => performance.timeOrigin + performance.now();

export class AgentKilled extends Error {}

/** Runs `work(step)` as one session. Make each model call and tool call through `step`. */
export async function session({ id, agent, user = "" }, work) {
  const identity = { "gen_ai.conversation.id": id, "gen_ai.agent.name": agent, "enduser.id": user };
  const question = new URLSearchParams({ session: id, service, agent, user });

  async function traced(name, attributes, parent, call) {
    const span = tracer.startSpan(name, { attributes: { ...identity, ...attributes }, startTime: now() }, parent);
    try {
      return await call(span);
    } catch (error) {
      span.setStatus({ code: SpanStatusCode.ERROR, message: String(error) });
      throw error;
    } finally {
      span.end(now());
    }
  }

  return traced(`invoke_agent ${agent}`, { "gen_ai.operation.name": "invoke_agent" }, ROOT_CONTEXT, (root) =>
    work(async (name, attributes, call) => {
      await permission(question);
      return traced(name, attributes, trace.setSpan(ROOT_CONTEXT, root), call);
    }),
  );
}

/** Sends the spans that are left. Call it before the process ends. */
export async function shutdown() {
  await provider.shutdown().catch(() => console.warn("Some spans did not reach Loopstop."));
}

async function permission(question) {
  let answer = (await ask(question)) ?? { allow: true };
  if (answer.retry_after) console.warn(`Loopstop paused this agent: ${answer.reason}`);
  while (!answer.allow && answer.retry_after) {
    await sleep(answer.retry_after * 1000);
    // An outage is no approval.
    answer = (await ask(question)) ?? answer;
  }
  if (!answer.allow) throw new AgentKilled(`Loopstop stopped this agent: ${answer.reason}`);
}

let awayUntil = 0;

/** The server's answer, or null. After a failure it is left alone for a while, so that calls do not each wait. */
async function ask(question) {
  if (now() < awayUntil) return null;
  try {
    const response = await fetch(`${url}/api/v1/check?${question}`, {
      headers,
      signal: AbortSignal.timeout(ANSWER_MS),
    });
    const answer = await response.json();
    if (typeof answer.allow !== "boolean") throw new Error(answer.detail ?? `it answered ${response.status}`);
    awayUntil = 0;
    return answer;
  } catch (error) {
    if (!awayUntil) console.warn(`Loopstop cannot be asked: ${error.cause?.message ?? error.message}`);
    awayUntil = now() + AWAY_MS;
    return null;
  }
}
