import json
import socket
import subprocess
import sys
import urllib.parse
import urllib.request

import pytest
from support import wait_for

from rltrain.runs.checkpoints import Checkpoints

TAGS = """train/return train/length eval/return loss/q agent/q_mean agent/grad_norm agent/epsilon replay/size replay/beta
replay/priority_max replay/weight_min replay/sample_age time/steps_per_second time/share_update info/height
info/parts/speed final_info/is_success"""


@pytest.mark.parametrize("load_fast", ["false", "true"])
def test_a_real_server_shows_curves_that_never_double_back(train, load_fast):
    overrides = "env.id=toys:Informative trainer.checkpoint_every=100 trainer.log_every=10"
    run = train(overrides, "trainer.total_steps=150", folder="run")
    Checkpoints(run.folder).states()[-1].unlink()
    assert "Resuming from step 100" in train(overrides, folder="run").out
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def ask(path, **query):
        url = f"http://127.0.0.1:{port}/data/plugin/{path}?{urllib.parse.urlencode(query)}"
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=10) as response:
                return json.load(response)
        except OSError:
            return []

    def steps(tag):
        return [step for _, step, _ in ask("scalars/scalars", run=".", tag=tag)]

    options = [f"--logdir={run.folder}", "--host=127.0.0.1", f"--port={port}", f"--load_fast={load_fast}"]
    with subprocess.Popen([sys.executable, "-m", "tensorboard.main", *options], stderr=subprocess.DEVNULL) as server:
        try:
            wait_for(lambda: 240 in steps("final_info/is_success") and 240 in steps("eval/return"))
            assert steps("replay/size") == [line["step"] for line in run.metrics] == list(range(10, 241, 10))
            assert steps("eval/return") == [120, 240]
            assert set(TAGS.split()) <= ask("scalars/tags")["."].keys()
            assert "toys:Informative" in ask("text/text", run=".", tag="config")[-1]["text"]
        finally:
            server.terminate()
    assert (run.metrics[-1]["info/height"], run.metrics[-1]["final_info/is_success"]) == (2.5, 1)
