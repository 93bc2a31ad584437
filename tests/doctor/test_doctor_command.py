import getpass
import io
import json
import platform
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import pytest
from doctor import planted
from hypothesis import given
from hypothesis import strategies as st

from surefoot._cli.main import main
from surefoot._doctor import inventory, plots, runner, steps
from surefoot._doctor.displays import Displays
from surefoot._doctor.privacy import Scrubber
from surefoot._doctor.results import Result, Status
from surefoot._doctor.text import Printer

TAGS = {
    *("html", "head", "meta", "title", "style", "body", "header", "main", "footer", "section"),
    *("h1", "h2", "p", "ul", "li", "a", "b", "div", "dl", "dt", "dd", "figure", "figcaption"),
    *("svg", "path", "text", "circle", "rect", "polyline"),
}


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self.words = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.words += data

    def all(self, wanted):
        return [attributes for tag, attributes in self.elements if tag == wanted]


@pytest.fixture
def identity(monkeypatch):
    monkeypatch.setattr(platform, "node", lambda: "lab-box7.example.org")
    monkeypatch.setattr(getpass, "getuser", lambda: "quokka")
    monkeypatch.setattr(Path, "home", lambda: Path("/home/Quokka Q"))


def test_the_real_command_is_useful_with_no_gpu_and_loads_no_driver(tmp_path):
    program = (
        "import sys; from surefoot._cli.main import main; code = main(sys.argv[1:]); "
        "assert not {'torch', 'wgpu', 'pynvml', 'sklearn'} & set(sys.modules); sys.exit(code)"
    )
    arguments = ["doctor", "--device", "cpu", "--save", str(tmp_path / "run.json")]
    done = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b""), done.stdout.decode()
    sections = json.loads((tmp_path / "run.json").read_text())["sections"]
    assert [section["title"] for section in sections] == ["Install", "Devices", "cpu"]
    passed = [result["check"] for result in sections[2]["results"] if result["status"] == "pass"]
    assert passed == ["opens", *runner.Doctor()._checks()]
    assert b"pass  neighbours" in done.stdout
    assert b"\x1b" not in done.stdout


def test_the_page_stands_alone_names_nobody_and_keeps_names_as_text(
    machine, monkeypatch, tmp_path, identity
):
    model = '<script>alert(1)</script> "R&D" <img src=x> card'
    machine.plug_in(info=replace(planted.RADEON, model=f"{model} \x1b[2Jserial 0324A7 of lab-box7"))
    planted.connector(machine.drm)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-8932f937-d72c-4106-c12f-20bd9faed9f6")
    monkeypatch.setenv("VK_DRIVER_FILES", "/scratch/quokka/mesa/radeon.json")
    monkeypatch.setenv("SUREFOOT_TOKEN", "hunter2")
    with planted.amdgpu(machine.pci, machine.holders):
        outcome = machine.examine_card("--report", tmp_path / "page.html")
    html = (tmp_path / "page.html").read_text()
    for private in ("quokka", "lab-box7", "0324A7", "SN778899", "8932f937", "hunter2", "\x1b"):
        assert private not in html + json.dumps(outcome.document, ensure_ascii=False)

    page = Page(html)
    assert f"rocm:0: {model}" in page.words
    assert {tag for tag, _ in page.elements} <= TAGS
    assert all(link["href"].startswith("#") for link in page.all("a"))
    assert not any(word in html for word in ("://", "url(", "@import"))
    titles = [plot["aria-label"].split()[0] for plot in page.all("svg")]
    assert titles == ["Latency", "Power", "Load"]
    assert len(page.all("circle")) == len(outcome["small steps"]["figures"]["waits"])


@pytest.mark.parametrize(
    ("text", "scrubbed"),
    [
        ("no /home/Quokka Q/.cache/x/a.so: gone", "no .../a.so: gone"),
        (r"'C:\Users\Someone Else\lib\a.dll'", "'.../a.dll'"),
        ('File "/mnt/Someone Else/a.py", line 3', 'File ".../a.py", line 3'),
        ("built by QUOKKA@lab-box7.example.org", "built by USER@HOST"),
        ("Linux 6.1.0-lab-box7", "Linux 6.1.0-HOST"),
        ("Serial Number: 1652A, serial port", "Serial Number: SERIAL, serial port"),
        ("/dev/dri/renderD128, 2 pairs/s, 3 GFLOP/s, Driver/library", None),
    ],
)
def test_scrubbing(identity, text, scrubbed):
    assert Scrubber().text(text) == (scrubbed or text)


def test_a_default_account_does_not_erase_the_vendor(monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "nvidia")
    assert Scrubber().text("NVIDIA Orin") == "NVIDIA Orin"


@given(st.lists(st.floats(1e-8, 100), min_size=1, max_size=20), st.floats(1e-9, 10))
def test_every_wait_is_drawn_inside_its_plot(waits, batched):
    figures = steps.assess(steps.Timings(waits, batched), Displays([], ""), True).figures
    dots = Page(plots.latency(figures)).all("circle")
    assert len(dots) == len(waits)
    assert all(0 < float(dot["cx"]) < 860 and 0 < float(dot["cy"]) < 220 for dot in dots)


def test_what_could_not_be_read_is_a_gap_in_the_plot():
    phases = [{"name": "one queue", "start": 0, "end": 3, "load": None, "watts": 9}]
    readings = [[0, None, 9], [1, None, 9], [2, None, None], [3, None, 9]]
    page = Page(plots.idle({"phases": phases, "readings": readings}))
    assert (len(page.all("svg")), len(page.all("polyline"))) == (1, 2)


def test_a_terminal_that_lacks_a_character_gets_the_rest():
    stream = io.TextIOWrapper(io.BytesIO(), "ascii")
    Printer(stream).result(Result("opens", Status.FAIL, "Arc\u2122 A770", remedies=["Mend it."]))
    assert stream.buffer.getvalue().split() == b"FAIL opens Arc? A770 -> Mend it.".split()


def test_which_devices_a_name_stands_for(machine, monkeypatch):
    second_name = replace(planted.RADEON, name="wgpu:0", backend="wgpu")
    software = replace(second_name, name="wgpu:1", kind="software", vendor="Mesa", model="llvmpipe")
    machine.finds("wgpu", None, second_name, software)
    machine.finds("triton", None, planted.RADEON)

    def names(name):
        return [device.name for device in inventory.resolve(name)]

    assert names("all") == ["rocm:0", "wgpu:0", "cpu"]
    assert "rocm:0 for long jobs, wgpu:0 for shorter ones" in inventory.automatic().summary
    assert names("gpu") == names("rocm") == ["rocm:0"]
    assert names("wgpu:0, wgpu:1") == ["wgpu:0", "wgpu:1"]
    assert names("cuda:0") == names("cpu,cuda:0") == []
    assert inventory.listing().summary == "1 GPU and the CPU"
    monkeypatch.setenv("SUREFOOT_DEVICE", "wgpu:1")
    assert inventory.automatic().summary == "takes wgpu:1, because SUREFOOT_DEVICE says so"
    monkeypatch.setenv("SUREFOOT_DEVICE", "cuda:3")
    assert inventory.automatic().status is Status.FAIL


@pytest.mark.parametrize("option", ["--report", "--save", "--compare"])
def test_a_wrong_path_is_refused_before_any_check(tmp_path, capsys, option):
    assert main(["doctor", option, str(tmp_path / "nowhere" / "file")]) == 2
    out, err = capsys.readouterr()
    assert not out
    assert "nowhere" in err


def test_an_interrupt_leaves_the_earlier_run_whole(tmp_path, monkeypatch):
    def interrupt(self):
        raise KeyboardInterrupt

    monkeypatch.setattr(runner.Doctor, "run", interrupt)
    (tmp_path / "run.json").write_text("earlier")
    assert main(["doctor", "--save", str(tmp_path / "run.json")]) == 130
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


@pytest.mark.gpu
def test_a_real_gpu_computes_rightly_and_its_telemetry_is_read(capsys):
    main(["doctor", "--json", "--device", "gpu"])
    results = json.loads(capsys.readouterr().out)["sections"][-1]["results"]
    statuses = {result["check"]: result["status"] for result in results}
    for check in ("opens", "neighbours", "products", "precision", "rounding"):
        assert statuses[check] == "pass", results
    # Other tests may be using the card, so its load and speed are not judged here.
    assert statuses.keys() >= {"small steps", "speed", "idle load", "idle power"}
