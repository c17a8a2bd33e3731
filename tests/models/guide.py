"""The plugins that users are shown."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "olmo2.py"
GUIDE = (ROOT / "docs" / "architectures.md").read_text("utf-8")
MYARCH, WITH_OWN_OP = (code for code in re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL) if "def build(" in code)
(RUNNING_MEAN,) = (code for code in re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL) if "step.recur" in code)
