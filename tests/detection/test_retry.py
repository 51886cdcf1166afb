from tests.traces import found, played


def failure(name):
    return ("query", {"table": name}, f"Error: there is no table {name}")


def test_a_new_error_now_and_then_does_not_excuse_retrying_old_ones():
    assert found(played(map(failure, "aabacabdabab"))) == [("retry", 9)]


def test_failures_that_are_mostly_new_or_have_successes_between_them_are_spared():
    assert found(played(map(failure, "abcdefaghijkblmnop"))) == []
    assert found(played(call for n in range(20) for call in (failure("a"), ("edit", {"n": n}, "ok")))) == []


def test_a_result_that_reports_no_error_is_no_failure():
    assert (
        found(played(("q", {"t": name}, f'{{"error": null, "rows": "{name}"}}') for name in "aabacabdabab"))
        == []
    )
