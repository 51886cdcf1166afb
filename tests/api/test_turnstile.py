import asyncio

from loopstop_api.turnstile import Turnstile


def served(requests, given_up=()):
    """The paths in the order that they are begun, when all come at once."""
    begun = []

    async def app(scope, receive, send):
        begun.append(scope["path"])

    async def run():
        turnstile = Turnstile(app)
        scopes = [{"type": "http", "method": method, "path": path} for method, path in requests]
        tasks = [asyncio.create_task(turnstile(scope, None, None)) for scope in scopes]
        await asyncio.sleep(0)
        for number in given_up:
            tasks[number].cancel()
        await asyncio.wait(tasks, timeout=60)

    asyncio.run(run())
    return begun


def test_an_order_and_a_check_go_ahead_of_a_crowd_that_came_first():
    crowd = [("POST", "/v1/traces"), ("POST", "/api/v1/acknowledgements")] * 100
    begun = served([*crowd, ("POST", "/api/v1/kills"), ("GET", "/api/v1/check")])
    assert (begun[:2], len(begun)) == (["/api/v1/kills", "/api/v1/check"], 202)


def test_a_flood_of_one_kind_does_not_shut_out_the_other():
    assert "/v1/traces" in served([("POST", "/api/v1/presence")] * 100 + [("POST", "/v1/traces")])[:2]


def test_a_request_that_is_given_up_does_not_block_its_line():
    assert len(served([("POST", "/v1/traces")] * 3, given_up=[0])) == 2
