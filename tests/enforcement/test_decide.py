import subprocess
import sys

import pytest

from guardrail.enforcement.decision import Abilities, Finding, decide
from guardrail.policy.schema import Settings

ROUTES = {
    "check": Abilities(stop=False),
    "prompt": Abilities(steer="ahead"),
    "old turn": Abilities(steer="ahead", newest=False),
    "own reply": Abilities(steer="now", rewind=True),
    "out of tries": Abilities(steer="now"),
    "other model": Abilities(),
    "tool call": Abilities(mask=False),
    "report": Abilities(steer="now", rewind=True, reported=True),
    "long report": Abilities(steer="now", rewind=True, reported=True, mask=False),
}
TABLE = """
action gate       scope   check prompt old_turn own_reply out_of_tries other_model tool_call report long_report
flag   calibrated word    flag  flag   flag     flag      flag         flag        flag flag   flag
mask   calibrated match   mask  mask   mask     mask      mask         mask        block mask   block
mask   calibrated word    mask  mask   mask     mask      mask         mask        block mask   block
mask   calibrated topic   mask  block  omit     block     block        block       block block  block
mask   calibrated text    mask  block  omit     block     block        block       block block  block
steer  calibrated passage flag  steer  omit     rewind    block        block       block mask   block
steer  thesis     passage flag  steer  omit     steer     steer        block       block steer  steer
steer  always     word    flag  steer  omit     steer     steer        block       block steer  steer
steer  calibrated match   flag  block  omit     rewind    block        block       block mask   block
block  calibrated topic   flag  block  omit     block     block        block       block block  block
"""


@pytest.mark.parametrize("row", TABLE.strip().splitlines()[1:])
def test_each_route_takes_the_policys_action_or_a_stronger_one_and_monitor_mode_only_flags(row):
    action, gate, scope, *expected = row.split()
    finding = Finding(Settings(name="p", action=action, gate=gate), scope)
    assert [decide(finding, "enforce", can) for can in ROUTES.values()] == expected
    assert {decide(finding, "monitor", can) for can in ROUTES.values()} == {"flag"}


def test_deciding_and_reading_a_config_import_no_torch():
    modules = ["enforcement.draft", "enforcement.traces", "chat.editing", "chat.turns", "config_file"]
    imports = "".join(f"import guardrail.{module}; " for module in modules)
    subprocess.run([sys.executable, "-c", f"{imports}import sys; sys.exit('torch' in sys.modules)"], check=True)
