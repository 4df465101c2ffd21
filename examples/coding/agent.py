"""A very small coding agent: `agent.py FILE TASK` has a model rewrite FILE, and runs the tests."""

import json
import os
import subprocess
import sys
import urllib.request
from pathlib import Path


def ask(prompt: str) -> str:
    base = os.environ.get("OPENAI_BASE_URL", "https://api.openai.com/v1")
    model = os.environ.get("MODEL", "gpt-4o-mini")
    body = {"model": model, "messages": [{"role": "user", "content": prompt}]}
    # This is a placeholder. The broker swaps the key in, for this host alone.
    key = os.environ["OPENAI_API_KEY"]
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    request = urllib.request.Request(f"{base}/chat/completions", json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request) as response:
        return str(json.load(response)["choices"][0]["message"]["content"])


def main(path: Path, task: str) -> int:
    answer = ask(f"{task}\nAnswer with the whole new file in one code block.\n\n{path.read_text()}")
    path.write_text(answer.split("```")[1].partition("\n")[2])
    print(f"I updated {path}.")
    return subprocess.run([sys.executable, "-B", "-m", "unittest"], check=False).returncode


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2]))
