"""A real JupyterLab on loopback, in a real browser."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path

CHROMIUM = os.environ.get("GRUGKIT_CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
OFFLINE = [
    "--ServerApp.ip=127.0.0.1",
    "--LabApp.news_url=None",
    "--LabApp.extension_manager=readonly",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
]


@contextlib.contextmanager
def lab(folder, theme="JupyterLab Light", height=1000):
    """Gives a function that opens one of the folder's notebooks, and returns the page."""
    from playwright.sync_api import sync_playwright

    home, token = Path(folder, ".jupyter").resolve(), secrets.token_hex()
    settings = {
        "apputils-extension/themes": {"theme": theme},
        "apputils-extension/notification": {"fetchNews": "false"},
        "notebook-extension/tracker": {"windowingMode": "none"},
    }
    for name, values in settings.items():
        file = home / "JUPYTERLAB_SETTINGS_DIR" / "@jupyterlab" / f"{name}.jupyterlab-settings"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(values))
    places = (
        "JUPYTER_CONFIG_DIR",
        "JUPYTER_DATA_DIR",
        "JUPYTER_RUNTIME_DIR",
        "JUPYTERLAB_SETTINGS_DIR",
        "JUPYTERLAB_WORKSPACES_DIR",
    )
    environment = {**os.environ, **{name: str(home / name) for name in places}, "JUPYTER_TOKEN": token}
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--port=0", *OFFLINE]
    with (home / "log").open("w") as log:
        server = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
    try:
        while not (found := [file for file in home.glob("*/jpserver-*.json") if file.stat().st_size]):
            assert server.poll() is None, (home / "log").read_text()
            time.sleep(0.2)
        url = f"http://127.0.0.1:{json.loads(found[0].read_text())['port']}"
        with sync_playwright() as playwright:
            quiet = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
            browser = playwright.chromium.launch(executable_path=CHROMIUM, args=quiet)
            page = browser.new_page(viewport={"width": 1280, "height": height})
            page.set_default_timeout(120_000)

            def show(name):
                page.goto(f"{url}/lab/tree/{name}?reset&token={token}")
                page.wait_for_selector(".jp-Notebook .jp-Cell")
                return page

            yield show
    finally:
        server.terminate()
        server.wait()
