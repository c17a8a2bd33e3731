"""Real agents from npm, installed outside the checkout. They run in an empty home, and call only the given server."""

import os
import shutil
import subprocess
from pathlib import Path

from server_support import PATIENCE

from seamline.benchmarks.peer_cache import cached

CLAUDE_CODE, CODEX = "@anthropic-ai/claude-code@2.1.358", "@openai/codex@0.177.3"

_CODEX_CONFIG = """\
model_provider = "seamline"
model_context_window = 131072
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features = {{ plugins = false, apps = false }}

[model_providers.seamline]
name = "Seamline"
base_url = "{url}/v1"
env_key = "SEAMLINE_API_KEY"
"""


def _installed(package):
    def install(folder):
        subprocess.run(["npm", "install", "--prefix", folder, "--ignore-scripts", "--no-audit", package], check=True)

    name = package.rpartition("@")[0]
    return cached(package.partition("/")[2].replace("@", "-"), install) / "node_modules" / name


def _run(script, arguments, folder, variables):
    """Nothing of this process's environment is passed on."""
    node = Path(shutil.which("node"))
    for name in ("home", "tmp"):
        (folder / name).mkdir(exist_ok=True)
    basics = {"HOME": str(folder / "home"), "TMPDIR": str(folder / "tmp"), "PATH": f"{node.parent}:{os.defpath}"}
    return subprocess.run(
        [node, script, *arguments],
        cwd=folder / "work",
        env=basics | variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )


def claude_code(url, key, folder, prompt, *flags):
    variables = {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_AUTH_TOKEN": key,
        "ANTHROPIC_MODEL": "local",
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": "131072",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }
    return _run(_installed(CLAUDE_CODE) / "cli-wrapper.cjs", ["-p", prompt, *flags], folder, variables)


def codex(url, key, folder, prompt, *flags):
    config = folder / "home/.codex/config.toml"
    config.parent.mkdir(parents=True, exist_ok=True)
    config.write_text(_CODEX_CONFIG.format(url=url))
    arguments = ["exec", "--skip-git-repo-check", *flags, prompt]
    return _run(_installed(CODEX) / "bin/codex.js", arguments, folder, {"SEAMLINE_API_KEY": key})
