// A tool loop that Loopstop can stop:  node agent.js [--session ID] [--user NAME] "What was Acme's revenue?"

import { parseArgs } from "node:util";

import { AgentKilled, session, shutdown } from "./loopstop.js";

const MODEL = "gpt-4o-mini";
const SEARCH_WEB = {
  type: "function",
  function: {
    name: "search_web",
    parameters: { type: "object", properties: { query: { type: "string" } }, required: ["query"] },
  },
};

function searchWeb({ query }) {
  console.log(`searching for ${JSON.stringify(query)}`);
  return "No results found. Try again.";
}

/** A message of Chat Completions, as the GenAI conventions have it. */
function recorded({ role, content, tool_calls, tool_call_id }) {
  if (role === "tool") return { role, parts: [{ type: "tool_call_response", id: tool_call_id, response: content }] };
  const calls = (tool_calls ?? []).map((call) => ({ type: "tool_call", id: call.id, ...call.function }));
  return { role, parts: [...(content ? [{ type: "text", content }] : []), ...calls] };
}

function chat(step, messages) {
  const attributes = {
    "gen_ai.operation.name": "chat",
    "gen_ai.provider.name": "openai",
    "gen_ai.request.model": MODEL,
    "gen_ai.input.messages": JSON.stringify(messages.map(recorded)),
  };
  return step(`chat ${MODEL}`, attributes, async (span) => {
    const response = await fetch(`${process.env.OPENAI_BASE_URL ?? "https://api.openai.com/v1"}/chat/completions`, {
      method: "POST",
      headers: { Authorization: `Bearer ${process.env.OPENAI_API_KEY}`, "Content-Type": "application/json" },
      body: JSON.stringify({ model: MODEL, messages, tools: [SEARCH_WEB] }),
    });
    if (!response.ok) throw new Error(`the model answered ${response.status}`);
    const { choices, usage } = await response.json();
    span.setAttributes({
      "gen_ai.output.messages": JSON.stringify([recorded(choices[0].message)]),
      "gen_ai.usage.input_tokens": usage?.prompt_tokens,
      "gen_ai.usage.output_tokens": usage?.completion_tokens,
    });
    return choices[0].message;
  });
}

function runTool(step, call) {
  const attributes = {
    "gen_ai.operation.name": "execute_tool",
    "gen_ai.tool.name": call.function.name,
    "gen_ai.tool.call.id": call.id,
    "gen_ai.tool.call.arguments": call.function.arguments,
  };
  return step(`execute_tool ${call.function.name}`, attributes, (span) => {
    const result = searchWeb(JSON.parse(call.function.arguments));
    span.setAttribute("gen_ai.tool.call.result", result);
    return result;
  });
}

async function answer(step, question) {
  const messages = [{ role: "user", content: question }];
  while (true) {
    const reply = await chat(step, messages);
    if (!reply.tool_calls?.length) return reply.content;
    messages.push(reply);
    for (const call of reply.tool_calls) {
      messages.push({ role: "tool", tool_call_id: call.id, content: await runTool(step, call) });
    }
  }
}

const { values, positionals } = parseArgs({
  options: { session: { type: "string", default: crypto.randomUUID() }, user: { type: "string" } },
  allowPositionals: true,
});
const question = positionals.join(" ") || "What was Acme's revenue?";
try {
  const who = { id: values.session, agent: "researcher", user: values.user };
  console.log(await session(who, (step) => answer(step, question)));
} catch (error) {
  if (!(error instanceof AgentKilled)) throw error;
  console.error(error.message);
  process.exitCode = 3;
} finally {
  await shutdown();
}
