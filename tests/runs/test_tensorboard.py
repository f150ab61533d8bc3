import json
import socket
import subprocess
import sys
import urllib.parse
import urllib.request
from concurrent.futures import ThreadPoolExecutor

from support import field, wait_for

from rltrain.storage.checkpoints import Checkpoints

TAGS = """train/return train/length eval/return loss/q agent/q_mean agent/grad_norm agent/epsilon replay/size replay/beta
replay/priority_max replay/weight_min replay/sample_age time/steps_per_second time/share_update info/height
info/parts/speed final_info/is_success"""


def test_a_real_server_shows_curves_that_never_double_back_and_a_row_for_each_job(train, sweep):
    overrides = "env.id=toys:Informative trainer.checkpoint_every=100 trainer.log_every=10 trainer.compile=eager"
    run = train(overrides, "trainer.total_steps=150", folder="sweep/run")
    Checkpoints(run.folder).states()[-1].unlink()
    assert "Resuming from step 100" in train(overrides, folder="sweep/run").out
    assert sweep("agent=dqn,iqn network.hidden=[8,4] trainer.total_steps=60 trainer.compile=eager").status == 0
    # TensorBoard has two readers of event files.
    with ThreadPoolExecutor() as pool:
        list(pool.map(check_served, [run, run], ["false", "true"]))


def check_served(run, load_fast):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def ask(path, **query):
        url = f"http://127.0.0.1:{port}/data/plugin/{path}?{urllib.parse.urlencode(query)}"
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=10) as response:
                return json.load(response)
        except OSError:
            return {}

    def steps(tag, run="run"):
        return [step for _, step, _ in ask("scalars/scalars", run=run, tag=tag)]

    options = ["--logdir=sweep", "--host=127.0.0.1", f"--port={port}", f"--load_fast={load_fast}"]
    with subprocess.Popen([sys.executable, "-m", "tensorboard.main", *options], stderr=subprocess.DEVNULL) as server:
        try:
            wait_for(lambda: 240 in steps("final_info/is_success") and 240 in steps("eval/return"))
            wait_for(lambda: steps("eval/return", "agent-dqn") and steps("eval/return", "agent-iqn"))
            assert steps("replay/size") == [line["step"] for line in run.metrics] == list(range(10, 241, 10))
            assert steps("eval/return") == [120, 240]
            assert set(TAGS.split()) <= ask("scalars/tags")["run"].keys()
            assert "toys:Informative" in ask("text/text", run="run", tag="config")[-1]["text"]
            request = json.dumps({"sliceSize": 9, "allowedStatuses": ["STATUS_UNKNOWN"]})
            rows = {row["name"]: row for row in ask("hparams/session_groups", request=request)["sessionGroups"]}
        finally:
            server.terminate()
    assert (run.metrics[-1]["info/height"], run.metrics[-1]["final_info/is_success"]) == (2.5, 1)
    assert sorted(rows) == ["agent-dqn", "agent-iqn", "run"]
    for agent in ("dqn", "iqn"):
        row = rows[f"agent-{agent}"]
        assert (row["hparams"]["agent"], row["hparams"]["network.hidden"]) == (agent, "[8, 4]")
        metrics = {metric["name"]["tag"]: metric["value"] for metric in row["metricValues"]}
        assert metrics["eval/return"] == field("eval_return")[f"agent-{agent}"]
