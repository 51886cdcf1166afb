import json
import re
import time

import pytest

from tests.history.archive import looping, working
from tests.processes import ROOT, eventually
from tests.traces import put

FOLDER = ROOT / "dashboards" / "grafana"
DASHBOARD = json.loads((FOLDER / "dashboards" / "loopstop.json").read_text())
HOSTILE = "shop\\' OR 1 --"


@pytest.fixture(scope="module")
def stored(archive):
    priced = looping("stuck").spans
    for span in priced[::2]:
        put(span, {"gen_ai.request.model": "gpt-4o"})
    for _ in range(2):
        archive.store("stuck", priced, "billing", "2.0")
    archive.store("well", working("well").spans, "billing")
    archive.store("elsewhere", looping("elsewhere", 6).spans, HOSTILE, "7")
    archive.store("old", looping("old", days_ago=30).spans, "billing", days_ago=30)
    eventually(lambda: sum(group.loops for group in archive.loops("")) == 3)
    return archive


def answers(archive, service):
    """Each panel's rows for the last week, with the macros expanded as the plugin does."""
    now, rows = int(time.time()) + 1, {}
    macros = {
        r"\$__timeFilter\((\w+)\)": rf"\1 >= toDateTime({now - 7 * 86_400}) AND \1 <= toDateTime({now})",
        r"\$__timeInterval\((\w+)\)": r"toStartOfInterval(toDateTime(\1), INTERVAL 3600 second)",
        r"\$\{service\}": service,
    }
    for panel in DASHBOARD["panels"]:
        (query,) = (target["rawSql"] for target in panel["targets"])
        for macro, expansion in macros.items():
            query = re.sub(macro, expansion, query)
        rows[panel["title"]] = [tuple(row) for row in archive.client.query(query).result_rows]
    return rows


def test_each_panel_gives_the_right_answer(stored):
    rows = answers(stored, DASHBOARD["templating"]["list"][0]["allValue"])
    dollars = stored.history.outline("stuck").waste.dollars
    by_verdict = [row[1:] for row in rows.pop("Sessions by verdict")]
    assert [sum(column) for column in zip(*by_verdict, strict=True)] == [1, 0, 0, 2]
    by_detector = rows.pop("Wasted tokens by detector")
    assert ({row[1] for row in by_detector}, sum(row[2] for row in by_detector)) == ({"repeat"}, 1320)
    assert [row[1:6] for row in rows.pop("Loops by fingerprint")] == [
        ("agent repeats search_web", "billing 2.0", 1, dollars, 770),
        ("agent repeats search_web", f"{HOSTILE} 7", 1, None, 550),
    ]
    assert [(*row[1:4], *row[5:]) for row in rows.pop("Sessions with findings")] == [
        ("elsewhere", HOSTILE, "kill", 12, 660),
        ("stuck", "billing", "kill", 16, 880),
    ]
    assert dollars > 0
    assert {title: only for title, ((only,),) in rows.items()} == {
        "Sessions": 3,
        "Tokens": 1760,
        "Loops": 2,
        "Stopped": 0,
        "Wasted tokens": 1320,
        "Wasted dollars": dollars,
    }


def test_the_choice_of_a_service_narrows_each_panel_and_its_name_stays_text(stored):
    (variable,) = DASHBOARD["templating"]["list"]
    pattern = variable["regex"].strip("/").replace("(?<", "(?P<")
    options = [re.match(pattern, row) for (row,) in stored.client.query(variable["query"]).result_rows]
    values = {option["text"]: option["value"] for option in options}
    assert list(values) == ["billing", HOSTILE]
    rows = answers(stored, values[HOSTILE])
    assert (rows["Sessions"], rows["Tokens"], rows["Wasted tokens"]) == ([(1,)], [(660,)], [(550,)])
    assert len(rows["Loops by fingerprint"]) == len(rows["Sessions with findings"]) == 1
    assert all("${service}" in panel["targets"][0]["rawSql"] for panel in DASHBOARD["panels"])


def test_the_panels_name_the_data_source_that_is_provisioned():
    text = (FOLDER / "provisioning" / "datasources" / "loopstop.yaml").read_text()
    provisioned = dict(re.findall(r"(?m)^    (uid|type): (.*)", text))
    for part in (*DASHBOARD["panels"], *DASHBOARD["templating"]["list"]):
        assert part["datasource"] == provisioned
