"""An edit to any of a plugin's own files gives the new result, and other edits cost nothing."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest

import slidebench
from made_up import feature_cohort, tissue, write_svs
from slidebench import Pretraining, ProtocolSpec, SlideEncoderSpec, TileEncoderSpec
from slidebench.cache import keys
from slidebench.cache.keys import files_digest, key_of, spec_key
from slidebench.cluster.payload import Payload, Requirements
from slidebench.models.build import construct
from slidebench.plugin import tracking
from slidebench.plugin.registry import Registry


@pytest.fixture(autouse=True)
def restart(tmp_path, monkeypatch):
    """Forgets the test's modules, as a new process would."""
    path = list(sys.path)
    monkeypatch.setattr(sys, "path", list(path))
    monkeypatch.setattr(sys, "dont_write_bytecode", False)

    def forget(*folders):
        for name, module in list(sys.modules.items()):
            about = getattr(module, "__dict__", {})
            if name in ("lab", "archs") or str(about.get("__file__")).startswith(str(tmp_path)):
                del sys.modules[name]
        sys.path[:] = [*(str(tmp_path / folder) for folder in folders), *path]
        sys.path_importer_cache.clear()
        keys._SOURCES.clear()
        tracking.forget_keys()

    yield forget
    forget()


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def plugin(top="", inside="pass"):
    return f"""
import importlib, os, runpy, sys, torch, slidebench
from pathlib import Path
{top}
class Pool(torch.nn.Module):
    def forward(self, bags): return bags[0].features[0] * self.factor
def build(widths, arch="wide"):
    {inside}
    module = Pool()
    module.factor = FACTOR
    return module
SPEC = slidebench.SlideEncoderSpec(name="mine", build=build, options={{"arch": "wide"}})
"""


ADD_SRC = "sys.path.insert(0, str(Path(__file__).parent / 'src'))"
IMPORT = "from net import FACTOR"
LAYOUTS = {
    "in ./src": ("src/net.py", plugin(f"{ADD_SRC}; {IMPORT}"), {}),
    "in ./src, inside build": ("src/net.py", plugin(inside=f"{ADD_SRC}; {IMPORT}"), {}),
    "in a deeper folder": (
        "a/b/net.py",
        plugin(inside=f"sys.path.append(str(Path(__file__).parent / 'a' / 'b')); {IMPORT}"),
        {},
    ),
    "hiding a neighbour": ("src/net.py", plugin(inside=f"{ADD_SRC}; {IMPORT}"), {"net.py": ""}),
    "on the path": ("path/net.py", plugin(IMPORT), {}),
    "on the path, inside build": ("path/net.py", plugin(inside=IMPORT), {}),
    "through relative imports": (
        "path/lab/numbers.py",
        plugin("from lab.deep import FACTOR"),
        {
            "path/lab/__init__.py": "",
            "path/lab/deep/__init__.py": "from .net import *",
            "path/lab/deep/net.py": "from .. import numbers\nFACTOR = numbers.FACTOR",
        },
    ),
    "inside a neighbour's function": (
        "path/net.py",
        plugin("import near", "FACTOR = near.factor()"),
        {"near.py": f"def factor():\n    {IMPORT}\n    return FACTOR"},
    ),
    "by a name made at run time": (
        "path/archs/wide.py",
        plugin(inside="FACTOR = importlib.import_module(f'archs.{arch}').FACTOR"),
        {},
    ),
    "by an option": (
        "path/wide.py",
        plugin(inside="FACTOR = importlib.import_module(arch).FACTOR"),
        {},
    ),
    "by its file": ("x/n.py", plugin(inside="FACTOR = runpy.run_path('x/n.py')['FACTOR']"), {}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_edited_helper_gives_new_embeddings(layout, restart):
    helper, code, others = LAYOUTS[layout]
    feature_cohort(4)
    first = np.load("feats.npz")["embedding"][::2]
    write({"mine.py": code, **others})
    for factor in (2, 16):
        write({helper: f"FACTOR = {factor}"})
        restart("path")
        before = spec_key(Registry.installed(["mine.py"]).get(SlideEncoderSpec, "mine"))
        assert (slidebench.embed("mine.py:f", "task.yaml").embeddings == factor * first).all()
        assert spec_key(Registry.installed(["mine.py"]).get(SlideEncoderSpec, "mine")) == before


HERE = "D = os.path.dirname(__file__)"
UNREAD = f"sys.path.insert(0, f'{{D}}/src'); {IMPORT}"
BY_FILE = (
    "import importlib.util as u; s = u.spec_from_file_location('net', f'{D}/src/net.py'); "
    "m = u.module_from_spec(s); s.loader.exec_module(m); FACTOR = m.FACTOR"
)
BY_LOADER = (
    "from importlib.machinery import SourceFileLoader; m = type(sys)('net'); "
    "SourceFileLoader('net', D + '/src/net.py').exec_module(m); FACTOR = m.FACTOR"
)
UNREADABLE = {
    "a sum": ("src/net.py", HERE, f"sys.path.insert(0, D + '/src'); {IMPORT}"),
    "an f-string": ("src/net.py", HERE, UNREAD),
    "two steps": (
        "third/repo/net.py",
        "ROOT = Path(__file__).parent / 'third'",
        f"sys.path.insert(0, str(ROOT / 'repo')); {IMPORT}",
    ),
    "home": ("~/lib/net.py", "", f"sys.path.insert(0, os.path.expanduser('~/lib')); {IMPORT}"),
    "a file's spec": ("src/net.py", f"{HERE}; {BY_FILE}", "pass"),
    "a loader": ("src/net.py", f"{HERE}; {BY_LOADER}", "pass"),
    "exec": ("src/net.py", f"{HERE}; exec(Path(f'{{D}}/src/net.py').read_text())", "pass"),
}


def follow_the_advice(run, file="mine.py"):
    """Adds the line that the refusal names, and returns it."""
    with pytest.raises(slidebench.UserError, match=f"Put this line in .*{file}") as refusal:
        run()
    line = str(refusal.value).splitlines()[-1]
    write({file: f"{Path(file).read_text()}\n{line}\n"})
    return line


@pytest.mark.parametrize("form", UNREADABLE)
def test_a_helper_that_the_source_hides_is_refused_until_it_is_listed(form, restart, monkeypatch):
    helper, top, inside = UNREADABLE[form]
    monkeypatch.setenv("HOME", str(Path("home").absolute()))
    feature_cohort(4)
    first = np.load("feats.npz")["embedding"][::2]
    file = Path("lab", Path(helper).expanduser())
    write({"lab/mine.py": plugin(top, inside), file: "FACTOR = 2"})

    def embed():
        restart()
        return slidebench.embed("lab/mine.py:f", "task.yaml").embeddings

    assert follow_the_advice(embed, "lab/mine.py") == f'SLIDEBENCH_HELPERS = ["{helper}"]'
    assert not list(Path("cache").glob("*/embeddings/*/*.h5"))
    assert (embed() == 2 * first).all()
    write({file: "FACTOR = 16"})
    assert (embed() == 16 * first).all()


LATE = f"""
import numpy as np, os, sys, torch, slidebench
{HERE}
def factor():
    {UNREAD}
    return FACTOR
"""
LATE_KINDS = {
    "features": """
class Net(torch.nn.Module):
    def forward(self, x): return x.mean((2, 3)) * factor()
SPEC = slidebench.TileEncoderSpec(name="mine", build=Net)
""",
    "embeddings": """
class Net(torch.nn.Module):
    def forward(self, bags): return bags[0].features[0] * factor()
def build(widths): return Net()
SPEC = slidebench.SlideEncoderSpec(name="mine", build=build)
""",
    "predictions": """
def fit(data): return lambda x: np.tile([1 / factor(), 1 - 1 / factor()], (len(x), 1))
SPEC = slidebench.ProtocolSpec(name="mine", build=fit, thread_safe=True)
""",
    "pretrained": """
class Net(torch.nn.Linear):
    def forward(self, bags): return super().forward(bags[0].features[0])
class Objective(torch.nn.Module):
    def __init__(self, encoder, data):
        super().__init__()
        self.encoder = encoder
    def forward(self, rows, cases): return (self.encoder.bias - 1 / factor() + 0.25).sum() ** 2
def build(widths): return Net(widths[0], 2)
SPEC = slidebench.SlideEncoderSpec(
    name="mine", build=build, from_scratch=True,
    pretrain=slidebench.Pretraining(build=Objective, options={"epochs": 2}),
)
""",
}


@pytest.mark.parametrize("namespace", LATE_KINDS)
def test_a_helper_that_is_first_loaded_during_the_work_is_noticed(namespace, restart):
    feature_cohort(24, split={"folds": 2})
    write_svs("a.svs", tissue(256, 256))
    write({"mine.py": LATE + LATE_KINDS[namespace], "src/net.py": "FACTOR = 2"})

    def run():
        restart()
        if namespace == "features":
            slidebench.extract("a.svs", "mine.py", "out")
        elif namespace == "embeddings":
            slidebench.embed("mine.py:f", "task.yaml")
        elif namespace == "predictions":
            slidebench.run("mean:f", "task.yaml", plugins=["mine.py"], protocol="mine")
        else:
            slidebench.pretrain("mine.py:f", "task.yaml", "weights.safetensors")

    def namespaces():
        return {entry.parent for entry in Path("cache").glob(f"*/{namespace}/*/*.h5")}

    follow_the_advice(run)
    assert not namespaces()
    for factor, count in ((2, 1), (16, 2)):
        write({"src/net.py": f"FACTOR = {factor}"})
        run()
        assert len(namespaces()) == count


def test_a_helper_that_another_plugin_imported_first_is_noticed():
    write({"mine.py": plugin(HERE, UNREAD), "src/net.py": "FACTOR = 2"})
    (spec,) = Registry().add_file(Path("mine.py"))
    spec_key(spec)
    sys.path.append(str(Path("src").absolute()))
    __import__("net")
    with pytest.raises(slidebench.UserError, match=r"src/net\.py"):
        construct(spec, ([2],), seed=0)


def test_a_hidden_package_is_listed_whole(restart):
    code = plugin(HERE, UNREAD.replace("net", "lab.net"))
    files = {"__init__.py": "", "net.py": "from .deep import *", "deep.py": "FACTOR = 2"}
    write({"mine.py": code} | {f"src/lab/{name}": text for name, text in files.items()})

    def key():
        restart()
        (spec,) = Registry().add_file(Path("mine.py"))
        found = spec_key(spec)
        construct(spec, ([2],), seed=0)
        return found

    assert follow_the_advice(key) == 'SLIDEBENCH_HELPERS = ["src/lab"]'
    before = key()
    write({"src/lab/deep.py": "FACTOR = 16"})
    assert key() != before


def test_what_ran_for_other_options_or_before_an_edit_is_not_held_against_a_plugin(restart):
    feature_cohort(4)
    first = np.load("feats.npz")["embedding"][::2]
    write({"path/wide.py": "FACTOR = 2", "path/narrow.py": "FACTOR = 4", "net.py": "FACTOR = 8"})
    write({"mine.py": LAYOUTS["by an option"][1], "other.py": "FACTOR = 16"})
    restart("path")
    for arch, factor in (("wide", 2), ("narrow", 4)):
        found = slidebench.embed("mine.py:f", "task.yaml", options={"arch": arch})
        assert (found.embeddings == factor * first).all()
    for module, factor in (("net", 8), ("other", 16)):
        write({"mine.py": plugin(f"from {module} import FACTOR")})
        assert (slidebench.embed("mine.py:f", "task.yaml").embeddings == factor * first).all()


def test_two_plugins_keep_the_helpers_in_their_own_src():
    feature_cohort(4)
    for folder, factor in (("a", 1), ("b", 2)):
        write({f"{folder}/mine.py": plugin(f"{ADD_SRC}; {IMPORT}")})
        write({f"{folder}/src/net.py": f"FACTOR = {factor}"})
    a, b = (slidebench.embed(f"{folder}/mine.py:f", "task.yaml").embeddings for folder in "ab")
    assert (b == 2 * a).all()


def test_a_plugin_never_gets_anothers_helper_inside_build():
    feature_cohort(4)
    for folder in "ab":
        write({f"{folder}/mine.py": plugin(inside=f"{ADD_SRC}; {IMPORT}")})
        write({f"{folder}/src/net.py": f"FACTOR = {ord(folder)}"})
    slidebench.embed("a/mine.py:f", "task.yaml")
    with pytest.raises(slidebench.UserError, match=r"would get .*a/src/net\.py in place"):
        slidebench.embed("b/mine.py:f", "task.yaml")


PACKAGE = {
    "lab/__init__.py": "from .other import Other\nfrom . import entered\nDESCRIPTION = 'a'",
    "lab/model.py": "def build():\n    from .layers import SIZE\n    import library",
    "lab/layers.py": "SIZE = 1\nif __name__ == '__main__':\n    import lab.training",
    "lab/alone.py": "import json, torch, slidebench, library\ndef build(): pass",
    "lab/entered.py": "TABLE = {}",
    "lab/other.py": "class Other: pass",
    "lab/training.py": "",
    "library.py": "",
}


def install(restart, about):
    write({f"site-packages/{name}": text for name, text in PACKAGE.items()})
    record = "".join(f"{name},,\n" for name in PACKAGE if name.startswith("lab/"))
    about = {"METADATA": "Name: lab\nVersion: 1\n", "RECORD": record, **about}
    write({f"site-packages/lab-1.dist-info/{name}": text for name, text in about.items()})
    restart("site-packages")


ENTRY_POINT = {"entry_points.txt": "[slidebench]\nlab = lab\n"}
FROM_A_FOLDER = {"direct_url.json": json.dumps({"url": "file:///lab", "dir_info": {}})}


@pytest.mark.parametrize("about", [ENTRY_POINT, FROM_A_FOLDER])
@pytest.mark.parametrize("kind", [TileEncoderSpec, SlideEncoderSpec, Pretraining, ProtocolSpec])
def test_only_the_files_that_bear_on_a_packages_code_key_it(kind, about, restart):
    install(restart, about)
    spec = kind(name="mine", build="lab.model:build")

    def changes_the_key(file, line="EDITED = 1"):
        before = spec_key(spec)
        with Path("site-packages", file).open("a") as opened:
            opened.write(f"\n{line}")
        restart("site-packages")
        return spec_key(spec) != before

    assert [file for file in PACKAGE if changes_the_key(file)] == ["lab/model.py", "lab/layers.py"]
    assert changes_the_key("lab/entered.py", "TABLE['size'] = 2")


def test_code_without_helpers_keeps_its_earlier_key(restart):
    install(restart, ENTRY_POINT)
    for build, file in (("lab.alone:build", "site-packages/lab/alone.py"), ("json:loads", None)):
        source = files_digest([Path(file or json.__file__)])
        spec = TileEncoderSpec(name="mine", build=build)
        assert spec_key(spec) == key_of({"build": build, "source": source})
    write({"mine.py": plugin(IMPORT), "net.py": "FACTOR = 1"})
    (spec,) = Registry().add_file(Path("mine.py"))
    fields = {"build": spec.build, "options": spec.options}
    assert spec_key(spec) == key_of(fields | {"source": files_digest([Path("mine.py")])})


def test_other_code_does_not_inherit_a_version(restart):
    write({"path/net.py": "", "mine.yaml": "like: resnet18\nbuild: net:build"})
    restart("path")
    spec = Registry.installed(["mine.yaml"]).tile_encoder("mine")
    before = spec_key(spec)
    write({"path/net.py": "SIZE = 2"})
    assert spec_key(spec) != before


@pytest.mark.parametrize("has_run", [True, False])
def test_a_helper_that_was_edited_after_its_import_is_refused(has_run, restart):
    feature_cohort(4)
    write({"mine.py": plugin(inside=IMPORT), "path/net.py": "FACTOR = 1"})
    restart("path")
    slidebench.embed("mine.py:f", "task.yaml") if has_run else __import__("net")
    write({"path/net.py": "FACTOR = 22"})
    os.utime("path/net.py", (later := Path("path/net.py").stat().st_mtime + 1, later))
    with pytest.raises(slidebench.UserError, match=r"net\.py has changed.*Restart Python"):
        slidebench.embed("mine.py:f", "task.yaml")


@pytest.mark.parametrize("layout", ["in ./src", "in ./src, inside build", "on the path"])
def test_a_worker_runs_the_drivers_helpers_or_refuses(layout, restart):
    helper, code, _ = LAYOUTS[layout]
    write({"mine.py": code, helper: "FACTOR = 1"})
    restart("path")
    payload = Payload.pack(
        abs, Requirements(code=Registry().add_file(Path("mine.py"))), Path("sent")
    )
    restart("path", "src")  # Workers inherit the driver's path.
    assert payload.unpack() is abs
    write({helper: "FACTOR = 22"})
    restart("path")
    with pytest.raises(slidebench.UserError, match=r"other code for mine|as it was when"):
        payload.unpack()
