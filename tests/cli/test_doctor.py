import re

from loopstop.testing import say
from tests.processes import free_port, loopstop, python


def install(folder, distribution, version, module, source=""):
    (folder / f"{module}.py").write_text(source)
    info = folder / f"{distribution.replace('-', '_')}-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {distribution}\nVersion: {version}\n")
    return {"PYTHONPATH": str(folder)}


def test_it_says_what_is_traced_and_that_the_server_answers(server):
    server.kill(session="someone")
    done = loopstop("doctor", "--url", server.url)
    assert (done.returncode, done.stderr) == (0, "")
    assert re.search(r"^openai +\d\S+ +model calls", done.stdout, re.MULTILINE)
    assert f"Server: answers at {server.url}" in done.stdout
    assert "1 order stands" in done.stdout


def test_a_server_that_is_named_but_absent_is_a_fault_with_its_fix():
    done = loopstop(
        "doctor", env={"LOOPSTOP_URL": f"http://127.0.0.1:{free_port()}", "LOOPSTOP_DISABLED": "1"}
    )
    assert done.returncode == 1
    for words in ("Server: no server answers", "Fix: loopstop serve", "Fix: unset LOOPSTOP_DISABLED"):
        assert words in done.stdout


def test_a_wrong_token_and_a_stranger_on_the_port_are_told_apart(own_server, scripted):
    guarded = own_server(env={"LOOPSTOP_TOKEN": "the-right-token-for-it"})
    assert "Fix: export LOOPSTOP_TOKEN" in loopstop("doctor", "--url", guarded.url).stdout
    assert "is not Loopstop" in loopstop("doctor", "--url", scripted([say("Hi")]).anthropic_url).stdout


def test_a_library_that_its_adapter_does_not_fit_is_a_fault_and_run_warns_of_it(tmp_path):
    env = install(tmp_path, "smolagents", "0.1.0", "smolagents") | {"LOOPSTOP_RAISE_FAULTS": ""}
    done = loopstop("doctor", env=env)
    assert done.returncode == 1
    assert re.search(r"^smolagents +0\.1\.0 +not in full", done.stdout, re.MULTILINE)
    assert "pip install --upgrade 'smolagents>=" in done.stdout
    done = loopstop("run", "--", *python("import smolagents; print('ran')"), env=env)
    (warning,) = done.stderr.splitlines()
    assert (done.stdout, warning.startswith("Loopstop cannot trace smolagents")) == ("ran\n", True)


def test_a_framework_with_no_adapter_is_listed_and_run_warns_of_it_once(tmp_path):
    env = install(tmp_path, "dspy", "3.0.0", "dspy")
    done = loopstop("doctor", env=env)
    assert (done.returncode, "dspy has no adapter" in done.stdout) == (0, True)
    twice = python("import importlib, dspy; importlib.reload(dspy)")
    (warning,) = loopstop("run", "--", *twice, env=env).stderr.splitlines()
    assert warning.startswith("Loopstop cannot trace dspy.")


def test_a_module_of_the_hosts_own_with_a_frameworks_name_is_left_alone(tmp_path):
    for name in ("dspy", "agents"):
        (tmp_path / f"{name}.py").write_text("")
    done = loopstop("run", "--", *python("import dspy, agents"), env={"PYTHONPATH": str(tmp_path)})
    assert (done.returncode, done.stderr) == (0, "")


def test_settings_that_cannot_work_are_named():
    done = loopstop("doctor", env={"LOOPSTOP_POLICY": "strcit"})
    assert (done.returncode, "the policy strcit is no file and no preset" in done.stdout) == (1, True)
