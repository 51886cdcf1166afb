from tests.processes import eventually
from tests.traces import Agent


def test_spans_sent_to_one_node_are_read_at_another(cluster, session_id):
    first, second = cluster.nodes
    first.send(Agent(session_id).prompt("Fix it.").edit_and_test(2).spans)
    eventually(lambda: second.report(session_id).get("llm_calls") == 4)
