import json

import pytest

from tests.traces import found, played

TAILS = [
    "",
    " news",
    " update",
    " today",
    " official",
    " details",
    " statement",
    " report",
    " summary",
    " list",
]
PARAPHRASES = [
    *("how do I reset my router", "reset router steps", "router reset guide", "how to reset the router"),
    *("factory reset for router", "router reset button", "reset my home router", "what resets a router"),
    "hard reset router how",
]
CHINESE = ["", "最新", "详情", "官方", "新闻", "公告", "汇总", "名单", "报道"]
DOCUMENTS = [
    f"Document {name}. " + f"It says a good deal about {name}. " * 4 for name in ("one", "two", "three")
]
CITIES = [
    "Paris",
    "Rome",
    "Oslo",
    "Lima",
    "Cairo",
    "Delhi",
    "Quito",
    "Seoul",
    "Tunis",
    "Perth",
    "Osaka",
    "Kyiv",
]
FRUITS = ["apples", "pears", "plums", "figs", "dates", "limes", "melons", "grapes", "peaches", "kiwis"]

LOOPS = {
    "suffixes": [("search", {"q": f"tyre safety recall{tail}"}, "[]") for tail in TAILS],
    "an answer that echoes the query": [
        ("search", {"text": f"tyre recall{tail}"}, f"No results for 'tyre recall{tail}'.") for tail in TAILS
    ],
    "the same documents, reordered": [
        ("ask", {"question": question}, json.dumps(DOCUMENTS[n % 3 :] + DOCUMENTS[: n % 3]))
        for n, question in enumerate(PARAPHRASES)
    ],
    "paraphrases with one word in common": [
        (
            "retrieve",
            {"text": f"{fruit} refund {city.lower()}" if n % 2 else f"refund {fruit} {city.lower()}"},
            "\n".join(f"{rank}. {DOCUMENTS[(rank + n) % 3]}" for rank in (1, 2, 3)),
        )
        for n, (fruit, city) in enumerate(zip(FRUITS, CITIES, strict=False))
    ],
    "no spaces": [("搜索", {"关键词": f"轮胎安全召回{tail}"}, "未找到结果") for tail in CHINESE],
    "a number that changes nothing": [("get", {"page": n}, DOCUMENTS[0] * 2) for n in range(10)],
    "narration": [("run", {"command": "make", "thought": fruit}, "Error: no rule") for fruit in FRUITS],
}

HEALTHY = {
    "a last word that varies": [
        ("code", {"q": f"find all usages of {name}"}, "No results") for name in FRUITS
    ],
    "cities, in Chinese": [
        ("库存", {"q": f"蓝色保温杯库存 {city}"}, "未找到")
        for city in ("北京", "上海", "广州", "深圳", "杭州", "南京", "成都", "武汉", "西安")
    ],
    "a long acknowledgement": [
        ("label", {"issue": 2100 + n}, f"Label added. {DOCUMENTS[0] * 2}") for n in range(20)
    ],
    "descriptions": [("task", {"in": "a", "description": f}, f"Created. {DOCUMENTS[0] * 2}") for f in FRUITS],
    "unrelated questions of a small library": [
        ("ask", {"query": f"what about {fruit}, {city.lower()}"}, json.dumps(DOCUMENTS))
        for fruit, city in zip(FRUITS, CITIES, strict=False)
    ],
    "partitions": [("check", {"table": "a", "partition": n}, DOCUMENTS[0] * 2) for n in range(12)],
    "codes": [("find", {"code": f"A{n}77X{n}"}, "[]") for n in range(30)],
    "names in a template": [
        ("search", {"q": f"open data portal of {city}"}, "No results") for city in CITIES
    ],
    "a slot in a template": [("search", {"q": f"are {fruit} on the recall list"}, "[]") for fruit in FRUITS],
    "numbers in a template": [("search", {"q": f"status of flight {n}"}, "Not found") for n in range(30)],
    "missing files": [
        ("read", {"path": f"/etc/app/{fruit}.conf"}, "Error: no such file") for fruit in FRUITS
    ],
    "similar payloads": [("note", {"text": f"tyre safety recall{tail}"}, "saved") for tail in TAILS],
    "inserts": [("sql", {"query": f"INSERT INTO stock VALUES ('{fruit}')"}, "[]") for fruit in FRUITS],
    "ids with one long answer": [("close", {"ticket_id": n}, DOCUMENTS[0] * 2) for n in range(30)],
    "rewordings that find things": [("search", {"q": f"tyre recall{tail}"}, f"See{tail}!") for tail in TAILS],
}


@pytest.mark.parametrize("loop", LOOPS)
def test_other_words_that_bring_nothing_new_are_a_loop(loop):
    assert found(played(LOOPS[loop])) == [("rewording", 8)]


@pytest.mark.parametrize("work", HEALTHY)
def test_another_target_or_payload_is_new_work(work):
    assert found(played(HEALTHY[work])) == []


def test_terms_that_the_prompt_gave_are_targets():
    calls = [("search", {"q": f"safety recall {fruit}"}, "[]") for fruit in ["", *FRUITS]]
    assert played(calls).verdict == "kill"
    assert played(calls, prompt=f"Check for recalls of: {', '.join(FRUITS)}").verdict == "ok"
