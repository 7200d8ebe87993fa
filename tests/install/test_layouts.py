"""Each distribution's kubelet, laid out as its makers' sources and manuals have it.

| Layout | From |
|---|---|
| kubeadm | `10-kubeadm.conf` of its packages, and the flag that it wrote up to 1.33 |
| EKS AL2023 | amazon-eks-ami: `kubelet.service`, and nodeadm's `internal/kubelet` |
| k3s | `pkg/daemons/agent`, and its manual's "Kubelet Configuration Files" |
| RKE2 | `pkg/executor/staticpod`, and its manual's "Kubelet configuration" |

The kubelet is a real process with that program name and those flags, which only waits.
"""

import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from streamsrv.common.errors import StreamError
from streamsrv.install.manual import ManualServer
from streamsrv.install.paths import kubelet_link
from streamsrv.install.switch import KubeletService
from streamsrv.install.systemd import exec_start
from streamsrv.server.cluster.kubelet import running_kubelets

CONTAINERD, K3S = (
    "unix:///run/containerd/containerd.sock",
    "unix:///run/k3s/containerd/containerd.sock",
)
OURS = "unix:///run/streamsrv/cri.sock"
UNIT_DROP_IN = Path("/etc/systemd/system/kubelet.service.d/zz-streamsrv.conf")
KUBEADM_COMMAND = "/usr/bin/kubelet $KUBELET_KUBECONFIG_ARGS $KUBELET_CONFIG_ARGS $KUBELET_KUBEADM_ARGS $KUBELET_EXTRA_ARGS"  # noqa: E501
KUBEADM_UNITS = {
    "kubelet.service": "[Service]\nExecStart=/usr/bin/kubelet\nRestart=always\n",
    "10-kubeadm.conf": "[Service]\nEnvironmentFile=-/var/lib/kubelet/kubeadm-flags.env\n"
    f"ExecStart=\nExecStart={KUBEADM_COMMAND}\n",
}


def config(endpoint):
    return f"kind: KubeletConfiguration\ncontainerRuntimeEndpoint: {endpoint}\n"


@pytest.fixture
def host(tmp_path):
    """Write files, start a program among them, and return it as a unit's kubelet."""

    def start(program, *words, units, files=()):
        for name, text in {program: "", **units, **dict(files)}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(text.encode())
        shutil.copy("/bin/sh", tmp_path / program)
        # k3s's first argument is its verb, which a shell takes for a script.
        (tmp_path / "server").write_text("echo; read line")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        argv = [tmp_path / program, "server", *words]
        process = stack.enter_context(subprocess.Popen(argv, cwd=tmp_path, **pipes))
        stack.callback(process.kill)
        assert process.stdout.readline() == b"\n"
        [kubelet] = [each for each in running_kubelets() if each.pid == process.pid]
        return KubeletService(kubelet, next(iter(units)), [tmp_path / name for name in units])

    with ExitStack() as stack:
        yield start


def switch(service):
    return service.switch_file(kubelet_link(service.own_setting().endpoint))


def check_drop_in(service, folder, runtime):
    """Once the file is there, the kubelet's endpoint is ours, and its own is still known."""
    path, text = switch(service)
    assert path == folder / "zz-streamsrv.conf"
    path.write_text(text)
    assert service.kubelet.endpoint_settings()[-1].endpoint == OURS
    assert (service.own_setting().endpoint, switch(service)) == (runtime, (path, text))


def test_kubeadms_flag_overrides_a_drop_in_so_it_gets_a_later_flag(host):
    flags = "--config-dir=conf.d", f"--container-runtime-endpoint={CONTAINERD}"
    path, text = switch(host("kubelet", *flags, units=KUBEADM_UNITS, files={"conf.d/a.conf": ""}))
    assert path == UNIT_DROP_IN
    assert exec_start(text) == f"{KUBEADM_COMMAND} --container-runtime-endpoint={OURS}"

    units = KUBEADM_UNITS | {path.name: text}
    again = host("later/kubelet", *flags, f"--container-runtime-endpoint={OURS}", units=units)
    assert (again.own_setting().endpoint, switch(again)) == (CONTAINERD, (path, text))


def test_kubeadm_with_its_endpoint_in_its_configuration(host):
    files = {"config.yaml": config("unix:///var/run/containerd/containerd.sock")}
    service = host("kubelet", "--config=config.yaml", units=KUBEADM_UNITS, files=files)
    assert service.own_setting().endpoint == "unix:///var/run/containerd/containerd.sock"
    assert switch(service)[0] == UNIT_DROP_IN


def test_eks(host, tmp_path):
    units = {"kubelet.service": "[Service]\nExecStart=/usr/bin/kubelet $NODEADM_KUBELET_ARGS\n"}
    files = {"config.json": f'{{"containerRuntimeEndpoint": "{CONTAINERD}"}}'}
    plain = host("kubelet", "--config=config.json", units=units, files=files)
    expected = f"/usr/bin/kubelet $NODEADM_KUBELET_ARGS --container-runtime-endpoint={OURS}"
    assert exec_start(switch(plain)[1]) == expected

    # nodeadm adds the folder only for a node with settings of its own.
    files["config.json.d/40-nodeadm.conf"] = '{"maxPods": 58}'
    flags = "--config=config.json", "--config-dir=config.json.d"
    with_folder = host("other/kubelet", *flags, units=units, files=files)
    check_drop_in(with_folder, tmp_path / "config.json.d", CONTAINERD)


def test_k3s(host, tmp_path):
    units = {"k3s.service": "[Service]\nExecStart=/usr/local/bin/k3s \\\n    server \\\n\n"}
    files = {"k3s/agent/etc/kubelet.conf.d/00-k3s-defaults.conf": config(K3S)}
    service = host("k3s/data/0123abcd/bin/k3s", units=units, files=files)
    assert service.kubelet.path("kubeconfig") == tmp_path / "k3s/agent/kubelet.kubeconfig"
    check_drop_in(service, tmp_path / "k3s/agent/etc/kubelet.conf.d", K3S)
    with pytest.raises(StreamError, match=r"/usr/local/bin/k3s.*1\.32 or later"):
        switch(host("old/data/0123abcd/bin/k3s", units=units))


def test_rke2(host, tmp_path):
    units = {"rke2-agent.service": "[Service]\nExecStart=/usr/local/bin/rke2 agent\n"}
    folder = tmp_path / "rke2/agent/etc/kubelet.conf.d"
    files = {f"{folder}/00-rke2-defaults.conf": config(K3S)}
    flags = f"--config-dir={folder}", "--containerd=/run/k3s/containerd/containerd.sock"
    check_drop_in(host("rke2/bin/kubelet", *flags, units=units, files=files), folder, K3S)
    with pytest.raises(StreamError, match="the flag --container-runtime-endpoint"):
        switch(host("old/kubelet", f"--container-runtime-endpoint={K3S}", units=units))


@pytest.mark.parametrize("socket", ["/run/crio/crio.sock", "/var/run/crio/crio.sock"])
def test_the_endpoint_keeps_the_ending_by_which_a_kubelet_knows_crio(host, socket):
    service = host("kubelet", f"--container-runtime-endpoint=unix://{socket}", units=KUBEADM_UNITS)
    assert exec_start(switch(service)[1]).endswith("=unix:///run/streamsrv/run/crio/crio.sock")


def test_what_would_override_our_file_is_refused(host):
    files = {"conf.d/zzz.conf": config(CONTAINERD)}
    with pytest.raises(StreamError, match=r"zzz\.conf would override"):
        switch(host("a/kubelet", "--config-dir=conf.d", units=KUBEADM_UNITS, files=files))
    units = KUBEADM_UNITS | {"zzz.conf": "[Service]\nExecStart=\nExecStart=/opt/kubelet\n"}
    with pytest.raises(StreamError, match=r"zzz\.conf would override"):
        switch(host("b/kubelet", units=units))


def test_a_wrapper_is_refused(host):
    units = {"kubelet.service": "[Service]\nExecStart=/bin/sh -c 'exec kubelet'\n"}
    with pytest.raises(StreamError, match="through /bin/sh"):
        switch(host("kubelet", units=units))


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_unit_as_people_write_it(newline):
    text = "#ExecStart=/no\n[Service]\n ExecStart = /bin/kubelet \\\n# off \\\n  --v=2\nUser=root"
    assert exec_start(text.replace("\n", newline)) == "/bin/kubelet --v=2"


def test_a_server_that_was_installed_by_hand_is_taken_out_of_the_kubelets_own_file(host, tmp_path):
    command = (
        "python streamsrv serve --runtime cri --cri-listen=unix:///run/streamsrv.sock --builtins"
    )
    server = ManualServer.of(command.split())
    text = "# mine\r\n" + config("unix:///run/streamsrv.sock")
    service = host("kubelet", "--config=c.yaml", units=KUBEADM_UNITS, files={"c.yaml": text})
    assert (server.flags, server.is_named_by(service.own_setting())) == (["--builtins"], True)
    changes = server.kubelet_changes(service.own_setting())
    assert changes == {tmp_path / "c.yaml": ("# mine\r\n" + config(CONTAINERD)).encode()}
