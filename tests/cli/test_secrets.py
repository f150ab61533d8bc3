"""A value from `${oc.env:...}` among an env's, a wrapper's or a logger's arguments is never stored or shown."""

import json
import logging
from pathlib import Path

import pytest
import vault
from omegaconf import OmegaConf
from support import field

from rltrain.config import secrets
from rltrain.specs.info import InfoTotals
from rltrain.utils import redaction
from rltrain.utils.errors import SettingError

PASSWORD = "hunter2-${x}'\\pw"
QUICK = "trainer.total_steps=60 trainer.compile=eager trainer.eval_envs=1"
VAULT = f"{QUICK} env.id=vault:Vault +env.kwargs.login.token=${{oc.env:TOKEN}}"


@pytest.fixture(autouse=True)
def _variables(monkeypatch):
    monkeypatch.setenv("TOKEN", PASSWORD)
    monkeypatch.setenv("PORT", "8443")
    monkeypatch.setattr(redaction, "_references", {})
    monkeypatch.setattr(redaction, "_variables", {})
    monkeypatch.setattr(vault, "RECEIVED", [])


def leaks(*results):
    files = [str(file) for file in Path().rglob("*") if file.is_file() and b"hunter2" in file.read_bytes()]
    return files + [text for result in results for text in (result.out, result.err) if "hunter2" in text]


@pytest.mark.parametrize(
    "argument",
    [
        "${oc.env:TOKEN}",
        "${ oc.env : TOKEN }",
        "https://me:${login.token}@plant:${oc.env:PORT}/${seed}",
        "${login}",
        ["${oc.select:login.token}", 1],
        "${oc.decode:${oc.env:PORT}}",
        "${oc.decode:'[${oc.env:PORT},1]'}",
        "${oc.env:UNSET,${oc.env:TOKEN}}",
        "${oc.env:UNSET,null}",
        "${oc.env:UNSET,'a, b'}",
        r"C:\keys\\${oc.env:TOKEN} \${literal}",
    ],
)
def test_a_reference_stands_alone_and_gives_the_value_of_the_original(argument):
    raw = {"seed": 3, "login": {"token": "${oc.env:TOKEN}"}, "env": {"kwargs": {"x": argument}}}
    stored = secrets.resolved(OmegaConf.create(raw))["env"]
    assert "hunter2" not in str(stored)
    assert "8443" not in str(stored)
    assert secrets.revealed(stored) == OmegaConf.to_container(OmegaConf.create(raw), resolve=True)["env"]
    assert secrets.resolved(OmegaConf.create({"env": stored}))["env"] == stored


def test_other_settings_are_stored_by_value():
    number = "${oc.decode:${oc.env:PORT}}"
    env = {
        "id": "${oc.env:PORT}",
        "frame_stack": number,
        "wrappers": ["${oc.env:PORT}", {"_target_": "${oc.env:PORT}"}],
    }
    assert secrets.resolved(OmegaConf.create({"seed": number, "env": env})) == {
        "seed": 8443,
        "env": {"id": "8443", "frame_stack": 8443, "wrappers": ["8443", {"_target_": "8443"}]},
    }


def test_a_reference_that_cannot_be_kept_is_refused():
    OmegaConf.register_new_resolver("shouted", str.upper, replace=True)
    with pytest.raises(SettingError, match=r"env\.kwargs\.x: cannot be stored"):
        secrets.resolved(OmegaConf.create({"env": {"kwargs": {"x": "${shouted:${oc.env:TOKEN}}"}}}))
    OmegaConf.clear_resolver("shouted")


def test_digests_are_salted_and_tell_a_change(monkeypatch):
    node = ["${oc.env:TOKEN}", "${oc.env:PORT}"]
    digests, tags = secrets.salted_digests(node), secrets.comparison_tags(node)
    assert digests["TOKEN"].split(":")[1] != secrets.salted_digests(node)["TOKEN"].split(":")[1]
    monkeypatch.setattr(secrets.log, "warning", lambda _, name: changed.append(name))
    changed = []
    monkeypatch.setenv("PORT", "8444")
    secrets.warn_of_changed_variables(node, {"variables": digests})
    assert changed == ["PORT"]
    assert [name for name, tag in secrets.comparison_tags(node).items() if tag != tags[name]] == ["PORT"]


def test_redaction_covers_other_spellings_and_spares_figures(monkeypatch):
    monkeypatch.setenv("URL", "db://me:p%40ss-word@host")
    monkeypatch.setenv("ONE", "1")
    for variable in ("URL", "PORT", "ONE"):
        redaction.register_secret(variable)
    text = redaction.redacted("p@ss-word refused at host:8443, 1 time in 184430 steps")
    assert text == "${oc.env:URL} refused at host:${oc.env:PORT}, 1 time in 184430 steps" == redaction.redacted(text)


def test_an_info_key_that_quotes_a_secret_is_logged_under_its_reference():
    redaction.register_secret("TOKEN")
    totals = InfoTotals()
    for latency in (1, 3):
        totals.add_info("info/", {"latency": {PASSWORD: latency}})
    assert totals.means() == {"info/latency/${oc.env:TOKEN}": 2}


def test_a_run_gets_the_values_and_keeps_none(train, rltrain, caplog):
    caplog.set_level(logging.INFO)
    wrapper = "env.wrappers=[{_target_:vault.Gateway,port:${oc.env:PORT},token:${oc.env:TOKEN}}]"
    logger = "logger=[tensorboard] +logger.mine._target_=vault.Uplink +logger.mine.token=${oc.env:TOKEN}"
    run = train(VAULT, wrapper, logger, folder="run")
    assert run.status == 0, run.err
    assert set(vault.RECEIVED) == {("env", PASSWORD), ("wrapper", 8443, PASSWORD), ("logger", PASSWORD)}
    later = [rltrain(*command.split()) for command in ("resume run trainer.total_steps=80", "eval run", "report .")]
    assert [result.status for result in later] == [0, 0, 0]
    assert leaks(run, *later) == []
    assert "logging in with ${oc.env:TOKEN}" in Path("run/train.log").read_text()
    assert json.loads(Path("run/summary.json").read_text())["resume_exact"]


@pytest.mark.parametrize("failure", ["+env.kwargs.fails=init", "+env.kwargs.fails=step sampler=processes"])
def test_an_envs_error_that_quotes_the_value_shows_the_reference(train, failure):
    run = train(VAULT, failure)
    assert (run.status, "refused ${oc.env:TOKEN}" in run.err) == (1, True), run.err
    assert leaks(run) == []


def test_a_missing_variable_is_named_only_by_commands_that_need_it(train, rltrain, monkeypatch):
    train(VAULT, "logger._target_=vault.Uplink +logger.token=${oc.env:PORT}", folder="run")
    monkeypatch.delenv("PORT")
    assert rltrain("eval", "run", "env.max_episode_steps=3").status == 0
    assert "logger.token: needs the environment variable PORT" in rltrain("resume", "run").err
    monkeypatch.delenv("TOKEN")
    assert "env.kwargs.login.token: needs the environment variable TOKEN" in rltrain("eval", "run").err
    assert rltrain("report", "run").status == 0


def test_a_sweep_keeps_no_value(sweep):
    result = sweep(VAULT, "seed=0,1")
    assert list(field("status").values()) == ["finished"] * 2
    assert leaks(result) == []


def test_a_run_that_stored_the_value_goes_on_with_the_reference(train, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2")
    train(QUICK, "env.id=vault:Vault +env.kwargs.login.token=hunter2", folder="run")
    resumed = train(VAULT.replace("trainer.total_steps=60", ""), "trainer.total_steps=80", folder="run")
    assert (resumed.status, "Resuming" in resumed.out) == (0, True)
    assert "hunter2" not in Path("run/config.yaml").read_text()
