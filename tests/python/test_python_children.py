"""In Python, the process that decodes a file is the interpreter with the native module, and runs no Python code."""

import shutil
import sys
from pathlib import Path

import tapetum
from reference.decode import FOLDER
from tests.support.checkpoints import TINY
from tests.support.launch import run

SCRIPT = """
import pathlib, sys
import tapetum
print("started")
[module] = pathlib.Path(tapetum.__file__).parent.glob("_native*.so")
module.unlink()
module.write_text("no library")
content = [{"type": "image_url", "image_url": {"url": pathlib.Path(sys.argv[2]).as_uri()}}]
params = tapetum.SamplingParams(max_tokens=2, ignore_eos=True)
[answer] = tapetum.LLM(sys.argv[1]).chat([{"role": "user", "content": content}], params, use_tqdm=False)
print(len(answer.outputs[0].token_ids))
"""


def test_a_script_needs_no_guard_and_outlives_an_upgrade_of_the_package(tmp_path):
    folder = tmp_path / "site packages"
    shutil.copytree(Path(tapetum.__file__).parent, folder / "tapetum")
    (folder / "script.py").write_text(SCRIPT)
    result = run(folder / "script.py", TINY, FOLDER / "avif_grey.avif", program=sys.executable)
    assert result.stdout == "started\n2\n", result.stderr
