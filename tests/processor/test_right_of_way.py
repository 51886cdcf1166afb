import threading

from loopstop_processor.right_of_way import RightOfWay


def test_long_work_waits_until_the_last_holder_has_left(monkeypatch):
    monkeypatch.setattr("loopstop_processor.right_of_way._PATIENCE_SECONDS", 600)
    way = RightOfWay()
    work = threading.Thread(target=way.give_way, daemon=True)
    with way:
        with way:
            work.start()
            work.join(0.05)
        work.join(0.05)
        assert work.is_alive()
    work.join(60)
    assert not work.is_alive()


def test_long_work_gets_turns_even_if_the_way_is_never_free():
    way = RightOfWay()
    work = threading.Thread(target=lambda: [way.give_way() for _ in range(10_000)], daemon=True)
    with way:
        work.start()
        work.join(60)
        assert not work.is_alive()
