"""One experiment on Ray and on real Flower processes."""

import contextlib
import datetime
import http.server
import ipaddress
import json
import os
import re
import signal
import sys
import threading
import weakref

import pytest
import torch
from conftest import NORMED
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from machines import FEDSIM, SWITCHES, Machine, has_namespaces, unroutable, until
from safetensors.torch import save_file

from fedsim.core.errors import RunError
from fedsim.runtimes.daemons import free_ports
from fedsim.runtimes.link import Link
from fedsim.runtimes.local import LocalGrid
from helpers import federate

POLICIES = """
[policies.hidden]
federation = { rounds = 1 }
secure_aggregation = true
dp_sgd = { sigma = 3.0, accountant = "rdp" }

[policies.remembering]
client = [{ name = "prune", keep = 0.5, error_feedback = true }, "own.py:Fade"]
"""
OWN = """
from normed import build

class Fade:
    factor = 1.0
    def apply(self, update):
        self.factor /= 2
        return {key: self.factor * value for key, value in update.items()}
"""
FAULTS = """
import os, time

class Fault:
    \"""Strikes the first client to reach round 2.\"""
    def __init__(self, kind, marker):
        self.kind, self.marker, self.round = kind, marker, 0
    def apply(self, update):
        self.round += 1
        if self.round == 2 and not os.path.exists(self.marker):
            try:
                open(self.marker, "x").close()
            except FileExistsError:
                return update
            if self.kind == "die":
                os._exit(1)
            if self.kind == "hang":
                time.sleep(600)
            return {key: value.flatten()[:-1] if self.kind == "shape" else value / 0 for key, value in update.items()}
        return update
"""
LATE = """
from torch import nn

class Late:
    calls = 0
    def __init__(self, kind):
        self.kind = kind
    def apply(self, update):
        self.calls += 1
        if self.calls == 1:
            return update
        if self.kind == "raise":
            raise ValueError("too late\\nand more")
        return {"nan": {key: value * float("nan") for key, value in update.items()}, "none": None,
                "shape": {key: value[:1] for key, value in update.items()}}[self.kind]

class Shy(nn.Linear):
    def __init__(self):
        super().__init__(196, 10)
    def forward(self, x):
        if not self.training:
            raise ValueError("not now")
        return super().forward(x.flatten(1))
"""
SERVER_ERRORS = [
    pytest.param("mlp", r"A defense on the server failed: ValueError: too late \(\S*late.py, line 13\)", id="defense"),
    pytest.param(
        "late.py:Shy", r"The model failed in evaluation: ValueError: not now \(\S*late.py, line 22\)", id="model"
    ),
]
PROXY = """
import socket, sys

with socket.create_server(("127.0.0.1", int(sys.argv[1]))) as server:
    print("listening")
    while True:
        with server.accept()[0] as caller:
            print(caller.recv(100))
"""


@pytest.fixture
def machine(tmp_path):
    with contextlib.closing(Machine(tmp_path)) as made:
        yield made


@pytest.fixture
def demanding(experiment, setup, tmp_path):
    """With SecAgg+, DP-SGD, defenses that keep state, starting weights, and code in two files of the user's."""
    (tmp_path / "own.py").write_text(OWN)
    save_file(setup('model={name="own.py:build"}', "seed=9").model().state_dict(), tmp_path / "start.safetensors")
    text = experiment.read_text().replace(
        "args = { hidden = [64] }", 'name = "own.py:build"\nweights = "start.safetensors"'
    )
    text = text.replace('{ name = "auto", steps = 40 }', '"analytic", { name = "cosine", steps = 10 }')
    experiment.write_text(text + "stress_test = false\n" + POLICIES)
    return experiment


def results_in(folder):
    return json.loads((folder / "results.json").read_text())


def fault(tmp_path, kind):
    (tmp_path / "faults.py").write_text(FAULTS)
    return f'policies.{kind}.client=[{{name="faults.py:Fault", kind="{kind}", marker="{tmp_path / kind}"}}]'


def flags(*changes):
    return [part for change in changes for part in ("--set", change)]


@pytest.mark.parametrize("runtime", ["ray", "deployment"])
@pytest.mark.slow
def test_it_equals_the_local_run_calls_nobody_and_leaves_nothing(machine, demanding, run, tmp_path, runtime):
    command = [*FEDSIM, "run", demanding, "--runtime", runtime, "--jobs", 1, "--out", "there"]
    (port,) = free_ports(1)
    proxy = machine.start(sys.executable, "-S", "-c", PROXY, port)
    until(proxy.log.read_text)
    process = machine.start(*command, env=dict.fromkeys(["HTTP_PROXY", "https_proxy"], f"http://127.0.0.1:{port}"))
    here = run()
    until(lambda: process.poll() is not None or proxy.log.read_text() != "listening\n", 300)
    assert proxy.log.read_text() == "listening\n"
    proxy.kill()
    assert process.wait() == 0, process.log.read_text()
    assert results_in(tmp_path / "there") == here | {"runtime": runtime}
    assert len({policy["model_sha256"] for policy in here["policies"].values()}) == len(here["policies"]) == 4
    until(lambda: not machine.processes(), 10)
    assert not has_namespaces() or machine.outside_calls() == 0


@pytest.mark.skipif(not has_namespaces(), reason="needs network namespaces")
def test_a_call_with_no_route_is_counted(machine):
    """In a namespace whose own loopback is down."""
    script = "(echo > /dev/tcp/127.0.0.1/9) 2> /dev/null; cat /proc/self/net/snmp*"
    assert unroutable(machine.run("unshare", "--net", "bash", "-c", script)) == 1


@pytest.mark.skipif(not has_namespaces(), reason="needs network namespaces")
@pytest.mark.slow
def test_a_cluster_of_two_nodes_with_no_shared_disk(machine, experiment, run, tmp_path, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    (tmp_path / "normed.py").write_text(NORMED)
    (tmp_path / "own.py").write_text(OWN)
    (tmp_path / "spy.py").write_text(
        "import os, ray, torch\nfrom fedsim import Reconstruction\n"
        "class Where:\n"
        "    def reconstruct(self, seen):\n"
        f"        notes = os.environ['NODE'], os.environ['CUDA_VISIBLE_DEVICES'], str(os.path.exists('{experiment}'))\n"
        "        return Reconstruction(inputs=torch.zeros(4, 1, 14, 14), labels=torch.zeros(4), notes=notes)\n"
    )
    (port,) = free_ports(1)
    hide = ["unshare", "--mount", "sh", "-c", f'mount -t tmpfs none {tmp_path}; exec "$@"', "-"]
    roles = {
        "head": ["--head", "--port", port, "--include-dashboard=false"],
        "other": ["--address", f"127.0.0.2:{port}"],
    }
    for number, (name, role) in enumerate(roles.items(), 2):
        own = [
            "--node-ip-address",
            f"127.0.0.{number}",
            "--num-cpus",
            1,
            "--num-gpus",
            1,
            "--object-store-memory",
            10**8,
        ]
        env = SWITCHES | {"HOME": str(home), "NODE": name, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}  # several nodes
        node = machine.start(*hide, "ray", "start", "--block", *role, *own, env=env, cwd=home)
        until(lambda node=node: "--block" in node.log.read_text() or node.poll())
        assert not node.poll(), node.log.read_text()
    changes = [
        'model={name="own.py:build"}',
        "adversary.stress_test=false",
        "adversary.targets=3",
        fault(tmp_path, "die").replace(str(tmp_path), str(home)),
    ]
    spied = flags(*changes, "adversary.attacks=['spy.py:Where']", "federation.rounds=3")
    machine.run(
        *FEDSIM, "run", experiment, "--runtime", "ray", "--address", f"127.0.0.2:{port}", "--out", "there", *spied
    )
    policies = results_in(tmp_path / "there")["policies"]
    notes = {tuple(attempt["notes"]) for policy in policies.values() for attempt in policy["attempts"]}
    assert notes == {(node, "0", "False") for node in ("head", "other")}
    assert [len(entry["clients"]) for entry in policies["die"]["rounds"]] == [3, 2, 3]
    here = run(*changes[:-1], "federation.rounds=3", "adversary.attacks=['analytic']", "policies.die={}")
    assert policies["none"]["model_sha256"] == here["policies"]["none"]["model_sha256"]


@pytest.mark.slow
def test_ctrl_c_ends_every_process_of_a_deployment(machine, experiment, tmp_path):
    changes = flags(fault(tmp_path, "hang"), "adversary.attacks=['analytic']")
    process = machine.start(
        *FEDSIM, "run", experiment, "--runtime", "deployment", "--jobs", 1, "--out", "out", *changes
    )
    until((tmp_path / "hang").exists)
    assert len(machine.processes()) > 8
    os.killpg(process.pid, signal.SIGINT)
    assert (process.wait(30), "--resume" in process.log.read_text()) == (130, True)
    until(lambda: not machine.processes(), 10)
    assert not list(tmp_path.glob("out/**/site.safetensors"))


def certificates(folder, nodes):
    """A certificate for loopback that is its own authority, and a key pair for each node."""
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    key, name = ec.generate_private_key(ec.SECP384R1()), x509.Name.from_rfc4514_string("CN=test")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(1)
    draft = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    draft = draft.add_extension(x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False)
    (folder / "link.crt").write_bytes(draft.sign(key, hashes.SHA256()).public_bytes(pem))
    (folder / "link.key").write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain))
    for node in nodes:
        key = ec.generate_private_key(ec.SECP384R1())
        (folder / node).write_bytes(key.private_bytes(pem, serialization.PrivateFormat.OpenSSH, plain))
        (folder / f"{node}.pub").write_bytes(
            key.public_key().public_bytes(serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH)
        )


@pytest.mark.slow
def test_a_running_federation_with_tls_a_stranger_and_faults(machine, experiment, fedsim, run, tmp_path):
    """Client 2 is never registered."""
    port, *ports = free_ports(4)
    address = f"127.0.0.1:{port}"
    certificates(tmp_path, ["key0", "key1", "key2"])
    assert fedsim("sites", experiment, "--out", tmp_path / "sites").status == 0
    tls = ["--ssl-ca-certfile", "link.crt", "--ssl-certfile", "link.crt", "--ssl-keyfile", "link.key"]
    link = machine.start(*FEDSIM, "serve", "superlink", *tls, "--enable-supernode-auth", "--port", port)
    (tmp_path / "config.toml").write_text(
        f'[superlink.own]\naddress = "{address}"\nroot-certificates = "{tmp_path}/link.crt"\n'
    )
    until(lambda: machine.listens(port))
    for key in ("key0", "key1"):
        machine.run("flwr", "supernode", "register", f"{key}.pub", "own", env=SWITCHES | {"FLWR_HOME": str(tmp_path)})
    nodes = [
        machine.start(
            *FEDSIM, "serve", "supernode", "--site", f"sites/client-{n}", "--superlink", address, "--port", ports[n],
            "--root-certificates", "link.crt", "--auth-supernode-private-key", f"key{n}",
        )
        for n in range(3)
    ]  # fmt: skip
    assert nodes[2].wait(120) == 1
    assert "SuperNode ID" not in nodes[2].log.read_text()
    assert link.log.read_text().count("Starting Flower SuperLink") == 1
    assert "DEBUG" not in link.log.read_text()

    changes = [
        "federation.timeout=4",
        "adversary.attacks=['analytic']",
        "adversary.stress_test=false",
    ]
    command = [
        *FEDSIM,
        "run",
        experiment,
        "--runtime",
        "deployment",
        "--address",
        address,
        "--jobs",
        1,
        *flags(*changes),
    ]
    secure = [*command, "--root-certificates", "link.crt"]
    assert "is from other data, weights or seeds" in machine.run(*secure, "--set", "seed=1", "--out", "other", status=1)

    faults = fault(tmp_path, "die"), fault(tmp_path, "hang")
    process = machine.start(*secure, "--out", "out", *flags(*faults))
    until((tmp_path / "hang").exists)
    os.killpg(link.pid, signal.SIGKILL)
    assert (process.wait(60), "does not answer" in process.log.read_text()) == (1, True)

    resumed = run(*changes, *faults, options=("--jobs", 1, "--resume"))["policies"]
    took_part = {name: [len(entry["clients"]) for entry in policy["rounds"]] for name, policy in resumed.items()}
    assert took_part == {"none": [2, 2], "die": [2, 1], "hang": [3, 3]}
    assert sorted(resumed["die"]["rounds"][1]["refused"].values()) == ["it did not answer in time", "it never joined"]
    assert "client-2: it never joined" in (tmp_path / "out/report.html").read_text()


@pytest.mark.parametrize("secure", [False, True])
@pytest.mark.parametrize(
    ("kind", "reason"), [("hang", "more than federation.timeout, 0.5 s"), ("shape", "shape"), ("nan", "NaN")]
)
def test_a_faulty_client_is_left_out_and_the_rest_are_averaged(setup, tmp_path, kind, reason, secure):

    changes = ["federation.timeout=0.5", "adversary.rounds=[2]", "adversary.targets=3", "federation.rounds=3"]
    made = setup(*changes, fault(tmp_path, kind), f"policies.{kind}.secure_aggregation={str(secure).lower()}")
    sound, faulty = federate(made), federate(made, kind)
    assert [list(entry.refused) for entry in faulty.rounds] == [[], ["client-0"], []]
    assert reason in faulty.rounds[1].refused["client-0"]
    others = [capture.observation.update["1.weight"] for capture in sound.captures if capture.nodes != (0,)]
    torch.testing.assert_close(
        faulty.released[0].observation.update["1.weight"], torch.stack(others).mean(0), atol=1e-5, rtol=1e-3
    )


def test_too_few_clients_left_is_an_error(fedsim, experiment, tmp_path):
    outcome = fedsim(
        "run",
        experiment,
        "--jobs",
        1,
        "--out",
        tmp_path / "out",
        *flags(fault(tmp_path, "nan"), "federation.min_clients=3"),
    )
    assert (outcome.status, "Only 2 client(s) were left in round 2" in outcome.err) == (1, True)


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        (["--address", "127.0.0.1:1"], 2, "--address goes with"),
        (["--runtime", "deployment", "--address", "127.0.0.1:1", "--set", "entropy=true"], 2, "With entropy"),
        (["--runtime", "deployment", "--set", "federation.clients=101"], 2, "up to 100 clients"),
        (["--policy", "pruned"], 2, "no policy 'pruned'"),
    ],
)
def test_what_cannot_work_is_refused_first(fedsim, experiment, tmp_path, options, status, message):
    outcome = fedsim("run", experiment, "--out", tmp_path / "out", *options)
    assert (outcome.status, message in outcome.err, (tmp_path / "out").exists()) == (status, True, False)


@pytest.mark.parametrize(("width", "held"), [(3000, 3), (1000, 10 + 2)], ids=["in turn", "in cohorts of ten"])
def test_replies_are_aggregated_as_they_come(setup, monkeypatch, width, held):
    alive, most, deliver = weakref.WeakSet(), [], LocalGrid._deliver

    def watch(grid, message):
        reply = deliver(grid, message)
        if reply.content.array_records:
            alive.add(reply)
            most.append(len(alive))
        return reply

    monkeypatch.setattr(LocalGrid, "_deliver", watch)
    federate(setup("federation.clients=40", "adversary.rounds=[1, 2]", f"model.args.hidden=[{width}]"))
    assert (len(most), max(most) <= held) == (80, True)


@contextlib.contextmanager
def refusing_server():
    """Yields its address on loopback, and the paths that it was asked for."""
    paths = []

    class Refuses(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            paths.append(self.path)
            self.send_error(403)

    with http.server.HTTPServer(("127.0.0.1", 0), Refuses) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"127.0.0.1:{server.server_port}", paths
        finally:
            server.shutdown()


def test_a_superlink_on_loopback_is_not_reached_through_a_proxy(monkeypatch):
    with refusing_server() as (link, direct), refusing_server() as (proxy, proxied):
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("HTTP_PROXY", f"http://{proxy}")
        with pytest.raises(RunError, match="refuses"):
            Link(link).stop(1)
    assert (len(direct), proxied, "NO_PROXY" in os.environ) == (1, [], False)


def late(tmp_path, kind):
    (tmp_path / "late.py").write_text(LATE)
    return f'policies.p.server=[{{name="late.py:Late", kind="{kind}"}}]'


def server_error(tmp_path, model):
    return flags(late(tmp_path, "raise"), f'model={{name="{model}"}}', "adversary.attacks=['analytic']")


@pytest.mark.parametrize(("model", "message"), SERVER_ERRORS)
def test_an_error_on_the_servers_side_names_the_users_line(fedsim, experiment, tmp_path, model, message):
    outcome = fedsim("run", experiment, "--jobs", 1, "--out", tmp_path / "out", *server_error(tmp_path, model))
    assert outcome.status == 1
    assert re.search(message, " ".join(outcome.err.split())), outcome.err
    assert "Traceback" not in outcome.err


@pytest.mark.parametrize(("kind", "message"), [("none", "dict of tensors"), ("shape", "has shape")])
def test_a_server_defense_that_returns_no_update_is_named(setup, tmp_path, kind, message):
    with pytest.raises(RunError, match=f"A defense on the server.*{message}"):
        federate(setup(late(tmp_path, kind)), "p")


@pytest.mark.parametrize("change", ["federation.min_clients=3", "policies.p.secure_aggregation=true"])
def test_after_nan_from_the_server_training_ends_with_a_diverged_model(setup, tmp_path, change):
    trained = federate(setup(late(tmp_path, "nan"), change, "federation.rounds=3", "adversary.rounds=[1, 2, 3]"), "p")
    assert [len(entry.clients) for entry in trained.rounds] == [3, 3, 0]
    assert [capture.round for capture in trained.released] == [1]
    assert trained.model.state_dict()["1.weight"].isnan().all()
