"""An agent that takes jobs on its standard input, each on a thread, and prints how each has ended."""

import asyncio
import json
import subprocess
import sys
import threading
from contextlib import nullcontext

import openai

import loopstop

CLIENT = openai.OpenAI()


def use(tool, arguments):
    if tool == "delegate":
        try:
            with loopstop.session(agent=arguments["agent"]):
                return work(arguments["prompt"])
        except loopstop.AgentKilled:
            return "The helper was stopped."
    if tool == "outsource":
        command = [sys.executable, "-m", "loopstop_cli", "run", "--service", arguments["service"], "--"]
        job = json.dumps({"prompt": arguments["prompt"]})
        return subprocess.run([*command, sys.executable, __file__], input=job, text=True).stdout or "Over."
    return f"Found {arguments}."


def carry_on(messages, reply):
    messages.append(reply)
    for call in reply.tool_calls or ():
        result = use(call.function.name, json.loads(call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return reply.tool_calls


def work(prompt):
    messages = [{"role": "user", "content": prompt}]
    while carry_on(messages, CLIENT.chat.completions.create(model="m", messages=messages).choices[0].message):
        pass
    return messages[-1].content


async def work_async(prompt):
    create, messages = openai.AsyncOpenAI().chat.completions.create, [{"role": "user", "content": prompt}]
    while carry_on(messages, (await create(model="m", messages=messages)).choices[0].message):
        pass
    return messages[-1].content


def take(prompt, session=None, user=None, awaited=False):
    try:
        with loopstop.session(session, user) if session else nullcontext():
            outcome = asyncio.run(work_async(prompt)) if awaited else work(prompt)
    except loopstop.AgentKilled as killed:
        outcome = f"killed: {killed.reason}"
    sys.stdout.write(f"{outcome}\n")
    sys.stdout.flush()


if __name__ == "__main__":
    for line in sys.stdin:
        threading.Thread(target=take, kwargs=json.loads(line)).start()
