"""Follows the tutorials on standalone libraries to the letter."""

import functools
import http.server
import io
import os
import queue
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import onnx_models, real_model, references
from support.standalone import run

TUTORIALS = Path(__file__).parents[2] / "tutorials"
FULL = pytest.mark.full


def blocks(tutorial, language):
    text = (TUTORIALS / f"{tutorial}.md").read_text()
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def follow(commands, folder):
    env = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    return run("sh", "-ec", "".join(commands), cwd=folder, env=env)


@pytest.mark.parametrize(
    ("tutorial", "language", "file", "steps"),
    [
        ("standalone_on_a_raspberry_pi", "c", "classify.c", (0, 1)),
        pytest.param("standalone_on_a_raspberry_pi", "c", "classify.c", (2,), marks=FULL),
        ("calling_from_another_language", "python", "classify.py", (0, 1)),
        pytest.param("calling_from_another_language", "rust", "classify.rs", (0, 2), marks=FULL),
    ],
)
def test_the_program_classifies(tutorial, language, file, steps, tmp_path):
    weight, frames = onnx_models.normal(32, 10), onnx_models.normal(6, 32, seed=1)
    onnx.save(onnx_models.single("MatMul", (1, 32), weight), tmp_path / "net.onnx")
    frames.tofile(tmp_path / "frames.bin")
    (tmp_path / file).write_text(*blocks(tutorial, language))
    printed = follow([blocks(tutorial, "sh")[step] for step in steps], tmp_path)
    classes = list(map(int, re.findall(r"^class (\d+)$", printed, re.MULTILINE)))
    assert classes == (frames @ weight).argmax(axis=1).tolist()


#: Added to the page: chooses the photo as a visitor would, and sends back the canvas.
VISITOR = """
<script type="module">
const [chooser, status, canvas] = document.querySelectorAll("input, output, canvas");
async function ready() {
  while (chooser.disabled) await new Promise((resume) => setTimeout(resume, 20));
}
await ready();
const chosen = new DataTransfer();
chosen.items.add(new File([await (await fetch("photo.png")).blob()], "photo.png"));
chooser.files = chosen.files;
chooser.dispatchEvent(new Event("change"));
await ready();
const path = `/${encodeURIComponent(status.textContent)}`;
canvas.toBlob((body) => fetch(path, { method: "POST", body }));
</script>"""


def visit(site, profile):
    """What the page in `site` posts: the path and the body."""
    posted = queue.Queue()

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_POST(self):
            posted.put((self.path, self.rfile.read(int(self.headers["Content-Length"]))))

    handler = functools.partial(Handler, directory=site)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        flags = [
            "--headless",
            "--disable-gpu",
            "--disable-quic",
            "--no-first-run",
            "--disable-sync",
        ]
        flags += ["--disable-background-networking", "--disable-component-update"]
        flags += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        flags += [f"--user-data-dir={profile}", *(["--no-sandbox"] if os.geteuid() == 0 else [])]
        address = f"http://127.0.0.1:{server.server_port}/"
        with subprocess.Popen(["chromium", *flags, address]) as browser:
            try:
                return posted.get(timeout=120)
            finally:
                browser.terminate()
                server.shutdown()


@FULL
def test_the_page_enlarges_a_photo_in_a_browser(tmp_path):
    from skimage import color, data
    from skimage import io as images

    model = shutil.copy(real_model("superres_pytorch_tutorial.onnx"), tmp_path / "sr.onnx")
    follow(blocks("super_resolution_in_a_page", "sh"), tmp_path)
    page = (TUTORIALS / "super_resolution_in_a_page.html").read_text()
    (tmp_path / "site/index.html").write_text(page + VISITOR)
    # It takes four of the page's tiles, and is exactly one input for the reference.
    grey = (color.rgb2gray(data.astronaut())[:224, 100:324] * 255).astype("uint8")
    images.imsave(tmp_path / "site/photo.png", grey)

    status, png = visit(tmp_path / "site", tmp_path / "profile")
    assert status.startswith("/Done")
    (expected,) = references.onnx_runtime(model, grey[None, None] / np.float32(255))
    found, inner = images.imread(io.BytesIO(png))[..., 1], np.s_[18:-18, 18:-18]
    assert np.abs(found - (255 * expected[0, 0]).clip(0, 255))[inner].max() <= 1
